//! The wrapper that every stored rivelet format shares.

use std::fmt;

const MAGIC_LEN: usize = 4;
const HEAD_LEN: usize = 8;
const CHECKSUM_LEN: usize = 4;

/// A magic number, a version, a length and a checksum around a body of bytes.
/// `docs/protocol.md` specifies the bytes.
#[derive(Clone, Copy, Debug)]
pub struct Envelope {
    name: &'static str,
    magic: [u8; MAGIC_LEN],
    version: u8,
}

impl Envelope {
    /// The longest body.
    pub const MAX_BODY: usize = u16::MAX as usize;

    /// Describes a format. Errors call it by `name`.
    pub const fn new(name: &'static str, magic: [u8; MAGIC_LEN], version: u8) -> Self {
        Self {
            name,
            magic,
            version,
        }
    }

    /// Wraps `body`.
    ///
    /// # Panics
    ///
    /// If `body` is longer than [`Self::MAX_BODY`].
    pub fn seal(&self, body: &[u8]) -> Vec<u8> {
        let len = u16::try_from(body.len()).expect("the body fits an envelope");
        let [low, high] = len.to_le_bytes();
        let mut sealed = [&self.magic, &[self.version, low, high, low ^ high], body].concat();
        sealed.extend(crc32fast::hash(&sealed).to_le_bytes());
        sealed
    }

    /// Checks `sealed` and returns its body.
    ///
    /// # Errors
    ///
    /// The bytes are of another format or a later version, cut short or damaged.
    pub fn open<'a>(&self, sealed: &'a [u8]) -> Result<&'a [u8], FormatError> {
        self.check(sealed).map_err(|problem| self.error(problem))
    }

    /// The same format in another version.
    #[must_use]
    pub const fn with_version(self, version: u8) -> Self {
        Self { version, ..self }
    }

    /// Like [`Self::open`] for this version or any earlier one, which it also returns.
    pub(crate) fn open_any<'a>(&self, sealed: &'a [u8]) -> Result<(u8, &'a [u8]), FormatError> {
        let version = match self.check(sealed) {
            Err(Problem::Version(version)) if (1..self.version).contains(&version) => version,
            _ => self.version,
        };
        Ok((version, self.with_version(version).open(sealed)?))
    }

    /// An error about this format, for a fault that the reader finds inside the body.
    pub fn error(&self, problem: Problem) -> FormatError {
        FormatError {
            name: self.name,
            problem,
        }
    }

    fn check<'a>(&self, sealed: &'a [u8]) -> Result<&'a [u8], Problem> {
        if !self
            .magic
            .starts_with(&sealed[..sealed.len().min(MAGIC_LEN)])
        {
            return Err(Problem::Foreign);
        }
        let &[.., version, low, high, check] =
            sealed.first_chunk::<HEAD_LEN>().ok_or(Problem::Cut)?;
        if low ^ high != check {
            return Err(Problem::Damaged);
        }
        let end = HEAD_LEN + usize::from(u16::from_le_bytes([low, high]));
        if sealed.len() < end + CHECKSUM_LEN {
            return Err(Problem::Cut);
        }
        let (covered, checksum) = sealed.split_at(end);
        if checksum != crc32fast::hash(covered).to_le_bytes() {
            return Err(Problem::Damaged);
        }
        if version != self.version {
            return Err(Problem::Version(version));
        }
        Ok(&covered[HEAD_LEN..])
    }
}

/// What is wrong with an input.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Problem {
    /// It is not this format at all.
    Foreign,
    /// Its end is missing.
    Cut,
    /// It was changed after it was written.
    Damaged,
    /// It is whole, but of a version that this release does not know.
    Version(u8),
}

/// An input that could not be read as the format that was expected.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct FormatError {
    name: &'static str,
    problem: Problem,
}

impl FormatError {
    /// What is wrong.
    pub fn problem(&self) -> Problem {
        self.problem
    }
}

impl fmt::Display for FormatError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name;
        match self.problem {
            Problem::Foreign => write!(f, "this is not a {name}"),
            Problem::Cut => write!(f, "the {name} is cut short: its end is missing"),
            Problem::Damaged => write!(f, "the {name} is damaged: it changed after it was made"),
            Problem::Version(version) => write!(
                f,
                "the {name} has format version {version}, which this release cannot read; upgrade rivelet"
            ),
        }
    }
}
