//! Buffers, regions and the pool.

use std::io::Write;
use std::sync::Arc;

use bytes::{BufMut, Bytes};
use rivelet_core::{Buffer, Frozen, Piece, Pool, Region};

#[test]
fn pieces_are_disjoint_and_give_the_owner_back_last() {
    let mut pieces = Region::new(vec![0u8; 10]).split(4);
    assert_eq!(Vec::from_iter(pieces.iter().map(Piece::len)), [4, 4, 2]);
    for (value, piece) in (1..).zip(&mut pieces) {
        piece.bytes_mut().unwrap().fill(value);
    }
    let last = pieces.pop().unwrap().into_owner::<Vec<u8>>().unwrap_err();
    drop(pieces);
    let last = last.into_owner::<String>().unwrap_err();
    assert_eq!(
        last.into_owner::<Vec<u8>>().unwrap(),
        [1, 1, 1, 1, 2, 2, 2, 2, 3, 3]
    );
}

#[test]
fn owner_with_inline_bytes_can_be_adopted() {
    let mut piece = Region::new([1u8, 2, 3]).into_piece();
    piece.bytes_mut().unwrap()[0] = 9;
    assert_eq!(piece.into_owner::<[u8; 3]>().unwrap(), [9, 2, 3]);
}

#[test]
fn owner_lives_until_the_last_view_goes() {
    let owner: Arc<[u8]> = Arc::new([1, 2, 3]);
    let view = Frozen::from_owner(owner.clone()).slice(1..);
    assert_eq!(
        (view.bytes().unwrap(), Arc::strong_count(&owner)),
        (&[2, 3][..], 2)
    );
    drop(view);
    assert_eq!(Arc::strong_count(&owner), 1);
}

#[test]
fn read_only_memory_never_thaws() {
    assert!(
        Frozen::from(Bytes::from_static(b"constant"))
            .thaw()
            .is_err()
    );
}

#[test]
#[should_panic(expected = "2..5 is outside 4 bytes")]
fn slice_past_the_end_panics() {
    let _ = Frozen::from(vec![0; 8]).slice(..4).slice(2..5);
}

#[test]
fn exposed_memory_is_sealed_only_by_its_last_holder() {
    let whole = Region::zeroed(6).into_piece().expose();
    let part = whole.slice(2..);
    part.copy_in(1, b"ab").unwrap();
    let mut copy = [9; 3];
    whole.copy_out(2, &mut copy).unwrap();
    assert_eq!(&copy, b"\0ab");
    let whole = whole.seal().unwrap_err();
    drop(part);
    assert_eq!(whole.seal().unwrap().bytes().unwrap(), b"\0\0\0ab\0");
}

#[test]
fn exposed_memory_reads_from_a_descriptor_within_its_bounds() {
    let (reader, mut writer) = std::io::pipe().unwrap();
    writer.write_all(b"abcdef").unwrap();
    let whole = Region::zeroed(5).into_piece().expose();
    assert_eq!(whole.slice(..4).read_from(1, &reader).unwrap(), 3);
    assert_eq!(whole.seal().unwrap().bytes().unwrap(), b"\0abc\0");
}

#[test]
fn buffers_keep_their_bytes_through_every_conversion() {
    for len in [0, 1, 32, 33, 128, 129, 8192, 8193] {
        let bytes = Vec::from_iter((0..len).map(|at| at as u8));
        let sources = [
            Buffer::copy_from_slice(&bytes),
            bytes.clone().into(),
            Bytes::from(bytes.clone()).into(),
        ];
        for mut buffer in sources {
            assert_eq!(Bytes::from(buffer.clone()), bytes);
            assert_eq!(buffer.share().bytes().unwrap(), bytes);
            assert_eq!(buffer, bytes);
        }
    }
}

#[test]
fn large_buffers_are_never_copied() {
    let bytes = vec![1; 100_000];
    let address = bytes.as_ptr();
    let mut buffer = Buffer::from(Bytes::from(Buffer::from(bytes)));
    assert_eq!(buffer.share().bytes().unwrap().as_ptr(), address);
}

#[test]
fn recycled_memory_never_shows_old_contents() {
    let address = Buffer::copy_from_slice(&[7; 120]).as_ptr();
    let reused = Buffer::copy_from_slice(&[1; 40]);
    assert_eq!((reused.as_ptr(), &*reused), (address, &[1; 40][..]));

    let pool = Pool::new(1 << 20);
    let mut piece = pool.take(5000).unwrap();
    piece.bytes_mut().unwrap().fill(7);
    let address = piece.bytes().unwrap().as_ptr();
    drop(piece);
    let reused = pool.take(6000).unwrap();
    assert_eq!(reused.bytes().unwrap().as_ptr(), address);
    assert_eq!(reused.bytes().unwrap(), [0; 6000]);
}

#[test]
fn pool_stays_under_its_cap_and_never_refuses() {
    let pool = Pool::new(16 << 10);
    let held = Vec::from_iter((0..10).map(|_| pool.take(4096).unwrap()));
    assert_eq!((held.len(), pool.size()), (10, 16 << 10));
    assert_eq!(pool.take_uncleared(100_000).unwrap().len(), 100_000);
    drop(held);

    // Idle blocks of another size make way.
    let large = pool.take(16 << 10).unwrap();
    let address = large.bytes().unwrap().as_ptr();
    drop(large.into_owner::<Vec<u8>>().unwrap_err());
    assert_eq!(pool.take(9000).unwrap().bytes().unwrap().as_ptr(), address);
    assert_eq!(pool.size(), 16 << 10);
}

#[test]
fn attachment_is_made_once_and_lives_as_long_as_the_memory() {
    let mark = std::sync::Arc::new(());
    let attach = |piece: &rivelet_core::Piece| {
        let made = piece
            .allocation()
            .attachment(|_| true, || Ok::<_, ()>(mark.clone()));
        drop(made.unwrap());
        std::sync::Arc::strong_count(&mark) - 1
    };
    let mut pieces = Region::zeroed(100).split(50);
    assert_eq!([attach(&pieces[0]), attach(&pieces[1])], [1, 1]);
    assert_eq!(pieces[1].allocation().as_raw().len(), 100);
    pieces.truncate(1);
    let _owner: Vec<u8> = pieces.remove(0).into_owner().unwrap();
    assert_eq!(std::sync::Arc::strong_count(&mark), 1);

    let pool = Pool::new(1 << 20);
    assert_eq!(
        [5000, 6000].map(|len| attach(&pool.take(len).unwrap())),
        [1, 1]
    );
    drop(pool);
    assert_eq!(std::sync::Arc::strong_count(&mark), 1);
}

#[test]
fn written_buffer_freezes_in_place_and_is_reused_without_its_old_bytes() {
    let pool = Pool::new(1 << 20);
    for len in [100, 8192, 8193, 300_000] {
        let mut buffer = pool.buffer(len);
        let address = buffer.as_ptr();
        buffer.write_all(&vec![7; len]).unwrap();
        let frozen = Buffer::from(buffer);
        assert_eq!((frozen.as_ptr(), &frozen[..]), (address, &vec![7; len][..]));
        drop(frozen);

        let mut again = pool.buffer(len);
        again.put_u8(1);
        assert_eq!((again.as_ptr(), &again[..]), (address, &[1][..]));
        assert_eq!(Buffer::from(again), [1]);
    }
}

#[test]
fn buffer_keeps_its_bytes_as_it_grows_past_the_pools_cap() {
    let pool = Pool::new(64 << 10);
    let (mut buffer, mut expected) = (pool.buffer(0), Vec::new());
    for round in 0..700 {
        for target in [&mut buffer as &mut dyn BufMut, &mut expected] {
            target.put_bytes(round as u8, round);
            target.put_u32(round as u32);
        }
    }
    (buffer[0], expected[0]) = (9, 9);
    assert_eq!(Buffer::from(buffer), expected);
    assert!(pool.size() <= 64 << 10);
}

#[test]
fn allocation_that_the_system_refuses_is_an_error_and_costs_the_pool_nothing() {
    let (pool, len) = (Pool::new(usize::MAX), 1 << 60);
    let text = format!("cannot allocate {len} bytes: the process is out of memory");
    assert_eq!(pool.take_uncleared(len).unwrap_err().to_string(), text);
    assert_eq!(pool.take(len).unwrap_err().to_string(), text);
    assert_eq!(Region::try_zeroed(len).unwrap_err().to_string(), text);
    assert_eq!(pool.size(), 0);
}

#[test]
fn taking_within_the_cap_waits_for_a_block_to_return() {
    let pool = Pool::new(8192);
    let held = pool.take_uncleared_within_cap(8000).unwrap();
    assert!(pool.take_uncleared_within_cap(1).is_none());
    drop(held);
    assert_eq!(pool.take_uncleared_within_cap(1).unwrap().len(), 1);
}
