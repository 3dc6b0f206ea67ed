//! A shared secret, as people give it.

use std::borrow::Cow;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use rivelet_proto::Error;

use crate::link::tls::Secret;

/// Text loses what an editor or a shell adds: its encoding, and line ends at its end. Anything else is
/// binary and kept whole, since decoding it would lose some of it.
fn key(given: &[u8]) -> Cow<'_, [u8]> {
    match encoding_rs::UTF_8.decode(given) {
        (text, _, false) => Cow::Owned(text.trim_end_matches(['\r', '\n']).into()),
        (_, _, true) => Cow::Borrowed(given),
    }
}

pub(super) fn parse(given: &[u8]) -> Result<Secret, Error> {
    // One that is too long as it is given may have been cut short.
    if given.len() > Secret::MAX {
        return Secret::new(given);
    }
    Secret::new(&key(given))
}

pub(super) fn read(path: &Path) -> Result<Secret, Error> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(Secret::MAX as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| Error::io(format_args!("read the secret file {path:?}"), error))?;
    parse(&bytes).map_err(|error| error.context(format_args!("cannot use the file {path:?}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn utf16(text: &str, to_bytes: fn(u16) -> [u8; 2]) -> Vec<u8> {
        text.encode_utf16().flat_map(to_bytes).collect()
    }

    #[test]
    fn what_an_editor_adds_is_no_part_of_a_secret() {
        let marked = "\u{feff}pässword\r\n";
        for saved in [
            "pässword\n".into(),
            "pässword\r\n\r\n".into(),
            marked.into(),
            utf16(marked, u16::to_le_bytes),
            utf16(marked, u16::to_be_bytes),
        ] {
            assert_eq!(key(&saved), "pässword".as_bytes());
        }
        assert_eq!(key(b" pass word "), &b" pass word "[..]);
    }

    #[test]
    fn binary_secret_is_kept_whole() {
        let secrets: [&[u8]; 4] = [
            b"\x80\x81key\n",
            b"\xef\xbb\xbf\xff\x01",
            // UTF-16's mark, and then an odd length or a lone surrogate.
            b"\xff\xfeabc",
            b"\xff\xfe\x00\xd8ab",
        ];
        for secret in secrets {
            assert_eq!(key(secret), secret);
        }
    }

    #[test]
    fn secret_has_16_to_4096_bytes_once_its_line_end_is_gone() {
        let error = parse(b"fifteen letters\r\n").unwrap_err().to_string();
        assert!(
            error.starts_with("the secret is shorter than 16 bytes"),
            "{error}"
        );
        assert!(parse(b"sixteen letters!").is_ok() && parse(&[7; 4096]).is_ok());
        assert!(parse(&[7; 4097]).is_err() && parse(&[0; 32]).is_err());
    }

    #[test]
    fn secret_that_is_only_what_an_editor_adds_is_empty() {
        for blank in [
            "\r\n".into(),
            "\u{feff}".into(),
            utf16("\u{feff}\n", u16::to_le_bytes),
        ] {
            let error = parse(&blank).unwrap_err();
            assert_eq!(error.to_string(), "the secret is empty");
        }
    }
}
