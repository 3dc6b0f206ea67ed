//! As much XDR (RFC 4506) as headers need. Unlike a general codec it can say where an item lies.

use std::ops::Range;

pub(crate) struct Reader<'a> {
    bytes: &'a [u8],
    at: usize,
}

impl<'a> Reader<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0 }
    }

    pub(crate) fn position(&self) -> usize {
        self.at
    }

    pub(crate) fn rest(&self) -> &'a [u8] {
        &self.bytes[self.at..]
    }

    pub(crate) fn skip(&mut self, len: usize) -> Option<&mut Self> {
        self.rest().get(..len)?;
        self.at += len;
        Some(self)
    }

    pub(crate) fn word(&mut self) -> Option<u32> {
        let word = word_at(self.bytes, self.at)?;
        self.at += 4;
        Some(word)
    }

    /// Where the bytes of an `opaque<most>` are.
    pub(crate) fn item(&mut self, most: usize) -> Option<Range<usize>> {
        let (len, start) = (self.word()? as usize, self.at);
        self.skip(len.checked_next_multiple_of(4).filter(|_| len <= most)?)?;
        Some(start..start + len)
    }

    pub(crate) fn opaque(&mut self, most: usize) -> Option<&'a [u8]> {
        self.item(most).map(|range| &self.bytes[range])
    }

    /// Skips `len` bytes if the next word is `present`.
    pub(crate) fn skip_if(&mut self, present: u32, len: usize) -> Option<&mut Self> {
        let len = if self.word()? == present { len } else { 0 };
        self.skip(len)
    }
}

pub(crate) fn word_at(bytes: &[u8], at: usize) -> Option<u32> {
    bytes
        .get(at..)?
        .first_chunk()
        .copied()
        .map(u32::from_be_bytes)
}

/// The length word of the item that begins at `position`.
pub(crate) fn length_before(bytes: &[u8], position: usize) -> Option<usize> {
    word_at(bytes, position.checked_sub(4)?).map(|len| len as usize)
}

pub(crate) fn put_words(out: &mut Vec<u8>, words: &[u32]) {
    out.extend(words.iter().flat_map(|word| word.to_be_bytes()));
}

pub(crate) fn put_opaque(out: &mut Vec<u8>, bytes: &[u8]) {
    put_words(out, &[bytes.len() as u32]);
    out.extend_from_slice(bytes);
    out.extend_from_slice(&[0; 3][..bytes.len().wrapping_neg() % 4]);
}
