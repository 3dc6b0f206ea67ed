//! Figures for people, which are never rounded to nothing.

/// `value` with at least three significant digits.
pub(crate) fn significant(value: f64) -> String {
    let decimals = if value > 0.0 {
        (2.0 - value.log10().floor()).max(0.0) as usize
    } else {
        0
    };
    format!("{value:.decimals$}")
}

/// A rate in the largest unit of which it has one, up to MiB.
pub(crate) fn byte_rate(bytes_per_second: f64) -> String {
    let (size, unit) = [(1_048_576.0, "MiB"), (1024.0, "KiB")]
        .into_iter()
        .find(|&(size, _)| bytes_per_second >= size)
        .unwrap_or((1.0, "bytes"));
    format!("{} {unit} a second", significant(bytes_per_second / size))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_of_any_size_keep_three_digits() {
        for (rate, text) in [
            (0.0, "0 bytes"),
            (0.04321, "0.0432 bytes"),
            (1000.0, "1000 bytes"),
            (300_000.0, "293 KiB"),
            (1_572_864.0, "1.50 MiB"),
            (9e9, "8583 MiB"),
        ] {
            assert_eq!(byte_rate(rate), format!("{text} a second"));
        }
    }
}
