//! The one-line text form of a stored value: a prefix, then its bytes in hex.

use data_encoding::HEXLOWER;

use crate::{Envelope, FormatError, Problem};

/// Strips what editors and terminals put around a pasted value.
pub(crate) fn trim(text: &str) -> &str {
    text.trim_matches(is_filler)
}

fn is_filler(c: char) -> bool {
    c.is_whitespace() || c == '\u{feff}'
}

/// Ignores letter case and all white space, since terminals and mail wrap long lines.
pub(crate) fn decode(
    envelope: &Envelope,
    prefix: &str,
    text: &str,
) -> Result<Vec<u8>, FormatError> {
    let text = text.replace(is_filler, "").to_ascii_lowercase();
    let Some(digits) = text.strip_prefix(prefix) else {
        let cut = prefix.starts_with(&text);
        return Err(envelope.error(if cut { Problem::Cut } else { Problem::Foreign }));
    };
    let damaged = envelope.error(Problem::Damaged);
    let (pairs, half_byte) = digits.as_bytes().split_at(digits.len() & !1);
    let sealed = HEXLOWER.decode(pairs).map_err(|_| damaged.clone())?;
    match envelope.open_any(&sealed) {
        Ok(_) if half_byte.is_empty() => Ok(sealed),
        Ok(_) => Err(damaged),
        // The prefix has already shown which format this is.
        Err(error) if error.problem() == Problem::Foreign => Err(damaged),
        Err(error) => Err(error),
    }
}

/// Gives a type with `to_bytes` and `from_bytes` its text form, and serde support that uses the
/// text in readable formats and the bytes in binary ones.
macro_rules! text_form {
    ($name:ident, $envelope:expr) => {
        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                let digits = data_encoding::HEXLOWER.encode(&self.to_bytes());
                write!(f, "{}{digits}", Self::TEXT_PREFIX)
            }
        }

        impl std::str::FromStr for $name {
            type Err = $crate::FormatError;

            fn from_str(text: &str) -> Result<Self, Self::Err> {
                Self::from_bytes(&$crate::text::decode(&$envelope, Self::TEXT_PREFIX, text)?)
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                if serializer.is_human_readable() {
                    serializer.collect_str(self)
                } else {
                    serializer.serialize_bytes(&self.to_bytes())
                }
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
                let parsed = if input.is_human_readable() {
                    String::deserialize(input)?.parse()
                } else {
                    Self::from_bytes(&serde_bytes::ByteBuf::deserialize(input)?)
                };
                parsed.map_err(serde::de::Error::custom)
            }
        }
    };
}

pub(crate) use text_form;
