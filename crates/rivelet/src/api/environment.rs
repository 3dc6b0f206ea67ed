//! The builder's settings as environment variables.

use std::ffi::OsString;
use std::fmt::Display;
use std::path::PathBuf;

use rivelet_proto::{Error, ErrorKind};

use super::builder::Builder;
use crate::link::registry::Transport;

fn size(text: &str) -> Result<usize, parse_size::Error> {
    let size = parse_size::Config::new().with_binary().parse_size(text)?;
    Ok(size.try_into().unwrap_or(usize::MAX))
}

fn duration(text: &str) -> Result<std::time::Duration, humantime::DurationError> {
    // In upper case `M` would mean months.
    humantime::parse_duration(&text.to_ascii_lowercase())
}

/// Subnet managers and sysfs write a partition key in hex. Without the `0x`, `8001` could be either.
fn partition(text: &str) -> Result<u16, &'static str> {
    (text.to_ascii_lowercase().strip_prefix("0x"))
        .and_then(|digits| u16::from_str_radix(digits, 16).ok())
        .ok_or("it must be from 0x1 to 0xffff, in hex with its 0x")
}

fn switch(text: &str) -> Result<bool, &'static str> {
    match &*text.to_ascii_lowercase() {
        "true" | "1" | "yes" | "on" => Ok(true),
        "false" | "0" | "no" | "off" => Ok(false),
        _ => Err("it must be true or false"),
    }
}

/// Applies one variable, if it is set and not blank.
fn apply<T, E: Display>(
    builder: Builder,
    (name, text): (&str, Option<OsString>),
    parse: impl FnOnce(&str) -> Result<T, E>,
    set: impl FnOnce(Builder, T) -> Builder,
) -> Result<Builder, Error> {
    let text = text.as_ref().map(|text| text.to_string_lossy());
    let Some(text) = text
        .as_deref()
        .map(str::trim)
        .filter(|text| !text.is_empty())
    else {
        return Ok(builder);
    };
    let value = parse(text).map_err(|error| {
        Error::new(
            ErrorKind::Invalid,
            format!("cannot use {name}={text:?}: {error}"),
        )
    })?;
    Ok(set(builder, value))
}

impl Builder {
    /// Replaces each setting for which a variable is set. Its name is `RIVELET_` and the method's
    /// name in upper case, such as `RIVELET_TRANSPORTS=shm,tcp`, `RIVELET_MAX_MESSAGE=16MiB` or
    /// `RIVELET_LIVENESS_TIMEOUT=30s`. Nothing reads these variables unless this is called.
    ///
    /// A blank variable counts as unset, except `RIVELET_SECRET` and `RIVELET_SECRET_FILE`: there it
    /// is an error, so that a slip in a script opens nothing. Setting both is an error too.
    ///
    /// # Errors
    ///
    /// Names the first variable whose value cannot be used, and why.
    pub fn from_env(self) -> Result<Self, Error> {
        self.with_variables(|name| std::env::var_os(name))
    }

    fn with_variables(
        mut self,
        variable: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Self, Error> {
        macro_rules! read {
            ($($parse:expr => $($setter:ident),+;)*) => {$($(
                let name = format!("RIVELET_{}", stringify!($setter).to_ascii_uppercase());
                self = apply(self, (&name, variable(&name)), $parse, Self::$setter)?;
            )+)*};
        }
        read! {
            Transport::parse_list => transports;
            switch => admit_anyone, trusted_network;
            str::parse::<PathBuf> => shm_directory;
            str::parse::<u8> => gid_index, traffic_class, service_level;
            partition => partition_key;
            duration => spin, liveness_timeout, connect_timeout, borrower_timeout;
            size => max_message, window_bytes, receive_budget, max_pull, max_pinned, pool_size;
            str::parse::<usize> => window_messages, max_connections, max_handshakes, accept_backlog, max_rails, max_leases, max_spans;
        }
        self = self.with_secret_of(variable("RIVELET_SECRET"), variable("RIVELET_SECRET_FILE"))?;
        let name = "RIVELET_DEVICE";
        apply(
            self,
            (name, variable(name)),
            str::parse::<String>,
            |builder, device| builder.device(&device),
        )
    }

    /// Unlike `apply`, it never puts a value in an error.
    fn with_secret_of(
        self,
        secret: Option<OsString>,
        file: Option<OsString>,
    ) -> Result<Self, Error> {
        match (secret, file) {
            (None, None) => Ok(self),
            (Some(secret), None) => {
                let builder = self.secret(secret.as_encoded_bytes());
                match &builder.credentials {
                    Some(Err(error)) => Err(error.context("cannot use RIVELET_SECRET")),
                    _ => Ok(builder),
                }
            }
            (None, Some(file)) => self
                .secret_file(file.to_str().map_or(&*file, |path| path.trim().as_ref()))
                .map_err(|error| error.context("RIVELET_SECRET_FILE")),
            (Some(_), Some(_)) => Err(Error::new(
                ErrorKind::Invalid,
                "both RIVELET_SECRET and RIVELET_SECRET_FILE are set; unset one",
            )),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    fn with(variables: &[(&str, &str)]) -> Result<Builder, Error> {
        Builder::default().with_variables(|name| {
            variables
                .iter()
                .find(|pair| pair.0 == name)
                .map(|pair| pair.1.into())
        })
    }

    #[test]
    fn values_are_read_as_people_write_them() {
        let variables = [
            ("RIVELET_TRANSPORTS", " TCP, ucx\r"),
            ("RIVELET_MAX_MESSAGE", "16 mib"),
            ("RIVELET_WINDOW_BYTES", "4K"),
            ("RIVELET_LIVENESS_TIMEOUT", "2M"),
            ("RIVELET_DEVICE", "mlx5_0, mlx5_1:1\n"),
            ("RIVELET_MAX_SPANS", ""),
            ("RIVELET_PARTITION_KEY", "0X80aB\n"),
            ("RIVELET_TRUSTED_NETWORK", "True "),
            ("RIVELET_ADMIT_ANYONE", "0"),
        ];
        let settings = with(&variables).unwrap();
        assert!(settings.config.trusts_network && !settings.admits_anyone);
        assert_eq!(settings.links.partition_key, Some(0x80ab));
        assert_eq!(settings.links.transports, [Transport::Tcp, Transport::Ucx]);
        assert_eq!(
            (
                settings.config.limits.max_message,
                settings.config.limits.window_bytes
            ),
            (16 << 20, 4096)
        );
        assert_eq!(settings.config.liveness_timeout, Duration::from_secs(120));
        assert_eq!(
            (
                &*settings.links.devices.join("|"),
                settings.transfer_limits.max_spans
            ),
            ("mlx5_0|mlx5_1:1", 1 << 20)
        );
    }

    #[test]
    fn bad_value_names_its_variable() {
        let error = with(&[("RIVELET_SPIN", "50")]).unwrap_err();
        assert!(
            error
                .to_string()
                .starts_with("cannot use RIVELET_SPIN=\"50\": time unit needed"),
            "{error}"
        );
    }

    #[test]
    fn secret_that_cannot_be_used_is_an_error_that_does_not_show_it() {
        let long = "hunter2".repeat(600);
        let cases: [(&[_], _); 4] = [
            (
                &[("RIVELET_SECRET", "")],
                "cannot use RIVELET_SECRET: the secret is empty",
            ),
            (
                &[("RIVELET_SECRET", &long)],
                "cannot use RIVELET_SECRET: the secret is over the limit of 4096 bytes",
            ),
            (
                &[("RIVELET_SECRET_FILE", "")],
                "RIVELET_SECRET_FILE: cannot read the secret file \"\": No such file or directory (os error 2)",
            ),
            (
                &[
                    ("RIVELET_SECRET", "hunter2"),
                    ("RIVELET_SECRET_FILE", "file"),
                ],
                "both RIVELET_SECRET and RIVELET_SECRET_FILE are set; unset one",
            ),
        ];
        for (variables, text) in cases {
            assert_eq!(with(variables).unwrap_err().to_string(), text);
        }
    }

    #[test]
    fn every_setter_has_a_variable() {
        let asked = std::cell::RefCell::new(Vec::new());
        let _ = Builder::default().with_variables(|name| {
            asked
                .borrow_mut()
                .push(name["RIVELET_".len()..].to_ascii_lowercase());
            None
        });
        let source = include_str!("builder.rs")
            .split_once("impl Builder {")
            .unwrap()
            .1;
        let declarations = source
            .lines()
            .map(str::trim)
            .filter(|line| line.starts_with("pub fn ") || line.contains(") => "));
        let setters = declarations
            .filter_map(|line| Some(line.trim_start_matches("pub fn ").split_once('(')?.0));
        let missing = Vec::from_iter(
            setters.filter(|setter| !asked.borrow().iter().any(|name| name == setter)),
        );
        assert_eq!(
            missing,
            [
                "credentials",
                "is_confined_to_loopback",
                "crypto_provider",
                "build"
            ]
        );
    }
}
