//! Choosing an entry of a port's table of partition keys.

use crate::Error;

/// Two ports can talk only if at least one has this bit of the key.
pub(crate) const FULL_MEMBER: u16 = 0x8000;

/// The index of the first full membership, or else of the first limited one. `wanted` allows only one
/// partition, and its own membership bit is ignored.
pub(crate) fn choose(
    table: impl Iterator<Item = Result<u16, Error>>,
    wanted: Option<u16>,
) -> Result<Option<u16>, Error> {
    let mut limited = None;
    for (key, index) in table.zip(0..=u16::MAX) {
        let key = key?;
        // Partition 0 marks an empty entry.
        let partition = key & !FULL_MEMBER;
        if partition == 0 || wanted.is_some_and(|it| it & !FULL_MEMBER != partition) {
            continue;
        } else if key & FULL_MEMBER != 0 {
            return Ok(Some(index));
        }
        limited.get_or_insert(index);
    }
    Ok(limited)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn full_membership_comes_first() {
        let table = [0x7fff, 0x8000, 0x0012, 0x8034, 0x8012, 0];
        let index = |table: &[u16], wanted| choose(table.iter().copied().map(Ok), wanted).unwrap();
        assert_eq!(index(&table, None), Some(3));
        assert_eq!(index(&table[..3], None), Some(0));
        assert_eq!(index(&table, Some(0x0012)), Some(4));
        assert_eq!(index(&table, Some(0xffff)), Some(0));
        assert_eq!(index(&table, Some(0x8056)), None);
        assert_eq!(index(&table, Some(0)), None);
    }
}
