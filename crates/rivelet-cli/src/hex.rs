//! Hex as people paste it: plain, or a dump with offset and text columns.

use anyhow::{Context, Result, bail, ensure};
use data_encoding::HEXLOWER_PERMISSIVE;

/// The most bytes that a dump's `*` lines may expand to.
const MAX_BYTES: usize = 8 << 20;
/// The bytes on a full line of `hexdump -C` and of Wireshark.
const ROW: usize = 16;

pub fn parse(text: &str) -> Result<Vec<u8>> {
    let text = text.replace("\r\n", "\n");
    let lines = (1..)
        .zip(text.split(['\n', '\r']).map(str::trim))
        .filter(|(_, line)| !line.is_empty());
    let first = lines
        .clone()
        .next()
        .context("there is no hex in the input")?
        .1;
    let mut dump = is_dump(first).then(Dump::default);
    let mut bytes = Vec::new();
    for (number, line) in lines {
        match &mut dump {
            Some(dump) => dump.read(line, &mut bytes),
            None => read_plain(line, &mut bytes),
        }
        .with_context(|| format!("line {number} of the hex"))?;
    }
    Ok(bytes)
}

fn read_plain(line: &str, bytes: &mut Vec<u8>) -> Result<()> {
    let is_separator = |c: char| c.is_whitespace() || matches!(c, ':' | ',');
    for word in line.split(is_separator).filter(|word| !word.is_empty()) {
        let digits = word.strip_prefix("0x").or(word.strip_prefix("0X"));
        let digits = match digits {
            Some(digit) if digit.len() == 1 => &format!("0{digit}"),
            _ => digits.unwrap_or(word),
        };
        let shown = &word[..word.floor_char_boundary(24)];
        ensure!(is_hex(digits), "{shown:?} is not hex");
        ensure!(
            digits.len() % 2 == 0,
            "{shown:?} has an odd number of digits"
        );
        bytes.extend(HEXLOWER_PERMISSIVE.decode(digits.as_bytes())?);
    }
    Ok(())
}

fn is_hex(word: &str) -> bool {
    !word.is_empty() && word.bytes().all(|c| c.is_ascii_hexdigit())
}

/// Splits a line into what may be its offset and the rest.
fn split_offset(line: &str) -> (&str, &str) {
    line.split_at(
        line.find(|c: char| !c.is_ascii_hexdigit())
            .unwrap_or(line.len()),
    )
}

/// An offset is followed by a colon and a space (`xxd`), or by a wide gap and single bytes.
fn is_dump(line: &str) -> bool {
    let (offset, rest) = split_offset(line);
    let has_single_bytes = rest
        .split_whitespace()
        .next()
        .is_some_and(|word| word.len() == 2);
    let is_set_apart = rest.starts_with("  ") || rest.starts_with('\t') || rest.ends_with('|');
    offset.len() >= 4 && (rest.starts_with(": ") || (is_set_apart && has_single_bytes))
}

#[derive(Default)]
struct Dump {
    first_offset: Option<usize>,
    /// The length of the last row, and whether a `*` has said that it repeats.
    last_row: usize,
    repeats: bool,
}

impl Dump {
    fn read(&mut self, line: &str, bytes: &mut Vec<u8>) -> Result<()> {
        if line == "*" {
            self.repeats = true;
            return Ok(());
        }
        let (offset, rest) = split_offset(line);
        let Ok(offset) = usize::from_str_radix(offset, 16) else {
            bail!("it does not begin with an offset, as the first line does")
        };
        let position = offset.wrapping_sub(*self.first_offset.get_or_insert(offset));
        if std::mem::take(&mut self.repeats) && self.last_row > 0 {
            ensure!(
                position <= MAX_BYTES,
                "the dump is over the limit of {MAX_BYTES} bytes"
            );
            while bytes.len() < position {
                bytes.extend_from_within(bytes.len() - self.last_row..);
            }
        }
        ensure!(
            position == bytes.len(),
            "its offset is {offset:#x}, but {:#x} bytes come before it: a line is missing or changed",
            bytes.len()
        );

        // The text column can look like hex, so it is told apart by where it stands.
        match rest.strip_prefix(':') {
            Some(xxd) => read_plain(
                xxd.trim_start().split("  ").next().unwrap_or_default(),
                bytes,
            )?,
            None => {
                let columns = rest.trim_start().split('|').next().unwrap_or_default();
                let hex = columns.split("   ").next().unwrap_or_default();
                hex.split_whitespace()
                    .take(ROW)
                    .try_for_each(|byte| read_plain(byte, bytes))?;
            }
        }
        self.last_row = bytes.len() - position;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::parse;

    /// Its text column is itself valid hex.
    const BYTES: &[u8] = b"0123456789abcdefab cd";

    #[test]
    fn every_pasted_form_gives_the_same_bytes() {
        let forms = [
            "303132333435363738396162636465666162206364",
            "30313233 34353637\r\n\r\n38396162 63646566 61622063 64\r\n",
            "30:31:32:33:34:35:36:37:38:39:61:62:63:64:65:66:61:62:20:63:64",
            "0x30,0x31, 0X32, 0x33343536373839,\r0x616263646566, 0x6162206364,",
            "00000000: 3031 3233 3435 3637 3839 6162 6364 6566  0123456789abcdef\n\
             00000010: 6162 2063 64                             ab cd\n",
            "00000000  30 31 32 33 34 35 36 37  38 39 61 62 63 64 65 66  |0123456789abcdef|\n\
             00000010  61 62 20 63 64                                    |ab cd|\n\
             00000015\n",
            "0000   30 31 32 33 34 35 36 37 38 39 61 62 63 64 65 66   0123456789abcdef\n\
             0010   61 62 20 63 64                                    ab cd\n",
            "0030  30 31 32 33 34 35 36 37  38 39 61 62 63 64 65 66  01234567 89abcdef\n\
             0040  61 62 20 63 64                                    ab cd\n",
        ];
        for form in forms {
            assert_eq!(parse(form).unwrap(), BYTES, "{form}");
        }
        assert_eq!(parse("AB cD 0xF").unwrap(), [0xab, 0xcd, 0x0f]);
    }

    #[test]
    fn words_of_zeros_are_data_and_not_offsets() {
        assert_eq!(
            parse("00000000 00000001\n00000002").unwrap(),
            [0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 2]
        );
    }

    #[test]
    fn star_repeats_the_row_before_it() {
        let dump = "00000000  07 07 07 07 07 07 07 07  07 07 07 07 07 07 07 07  |................|\n*\n00000030\n";
        assert_eq!(parse(dump).unwrap(), [7; 48]);
        assert!(parse(&dump.replace("00000030", "ffffffff0")).is_err());
    }

    #[test]
    fn faults_name_their_line() {
        let fault = |text| format!("{:#}", parse(text).unwrap_err());
        assert_eq!(fault("95\n\n0g"), "line 3 of the hex: \"0g\" is not hex");
        assert_eq!(
            fault("95 1"),
            "line 1 of the hex: \"1\" has an odd number of digits"
        );
        assert_eq!(fault(" \r\n"), "there is no hex in the input");
        assert!(fault("0000   95 01\n0020   02").contains("a line is missing"));
    }
}
