//! Channels as their users see them.

use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::{fs, thread};

use rivelet_core::Region;
use rivelet_core::drive::Arm;
use rivelet_shm::{Caching, Channel, Connector, Error, MAX_RECORD, Ticket};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

fn pair(connector: &Connector) -> (Channel, Channel) {
    let listener = connector.listen().unwrap();
    let maker = connector.connect(listener.ticket()).unwrap();
    (maker, listener.accept().unwrap())
}

fn sleep(channel: &mut Channel) {
    if channel.arm().unwrap() != Arm::Ready {
        let patience = Timespec {
            tv_sec: 60,
            tv_nsec: 0,
        };
        let woken = poll(&mut [PollFd::new(channel, PollFlags::IN)], Some(&patience));
        assert_eq!(woken, Ok(1), "a wake-up was lost");
        channel.acknowledge();
    }
    channel.disarm();
}

fn try_recv(channel: &mut Channel) -> Option<(u8, Vec<u8>)> {
    let (record, mut bytes) = (channel.peek().unwrap()?, Vec::new());
    let tag = record.tag();
    record.read_to_vec(&mut bytes);
    Some((tag, bytes))
}

fn records(count: usize) -> impl Iterator<Item = (u8, Vec<u8>)> {
    let mut random = fastrand::Rng::with_seed(1);
    (0..count).map(move |_| {
        let most = [40, 200, 9000, MAX_RECORD][random.usize(..4)];
        let mut bytes = vec![0; random.usize(..=most)];
        random.fill(&mut bytes);
        (random.u8(..), bytes)
    })
}

/// The bytes of pages that the memory has, whichever side touched them.
fn allocated(channel: &Channel) -> usize {
    let (memory, page) = (channel.as_raw(), rustix::param::page_size());
    let mut pages = vec![0u8; memory.len().div_ceil(page)];
    // SAFETY: the range is mapped, and there is a byte for each of its pages.
    let status = unsafe { libc::mincore(memory.as_ptr().cast(), memory.len(), pages.as_mut_ptr()) };
    assert_eq!(status, 0);
    pages.iter().filter(|&&state| state & 1 == 1).count() * page
}

fn name_of(ticket: Ticket) -> String {
    let name = u64::from_be_bytes(*ticket.to_bytes().first_chunk().unwrap());
    format!("rivelet-{name:016x}")
}

#[test]
fn records_arrive_whole_and_in_order_however_the_ring_grows_and_shrinks() {
    for limit in [0, 100_000, usize::MAX / 2] {
        let (mut near, mut far) = pair(&Connector::new().growth_limit(limit));
        thread::scope(|scope| {
            scope.spawn(|| {
                for (tag, bytes) in records(20_000) {
                    let (front, back) = bytes.split_at(bytes.len() / 3);
                    while !near.send(tag, [front, back]).unwrap() {
                        sleep(&mut near);
                    }
                    if tag < 8 {
                        thread::yield_now();
                        (0..2).for_each(|_| near.shrink());
                    }
                }
            });
            for expected in records(20_000) {
                while !far.has_record() {
                    sleep(&mut far);
                }
                assert!(try_recv(&mut far) == Some(expected));
            }
        });
        assert_eq!(try_recv(&mut far), None);
    }
}

#[test]
fn old_payload_that_looks_like_a_header_is_no_record() {
    let (mut near, mut far) = pair(&Connector::new().growth_limit(0));
    // It fills the first lap, and each of its words could be the header of the record numbered 2.
    let forged = (2u64 << 32 | 1 << 31).to_ne_bytes().repeat(1024);
    for bytes in [&forged[..], b"short"] {
        assert!(near.send(0, [bytes]).unwrap());
        assert_eq!(try_recv(&mut far).unwrap().1, bytes);
    }
    assert_eq!(try_recv(&mut far), None);
}

#[test]
fn burst_is_given_back_and_growth_is_bounded_for_all_channels_together() {
    let connector = Connector::new().growth_limit(600 << 10);
    let mut pairs = [(); 3].map(|()| pair(&connector));
    let idle = allocated(&pairs[0].0);
    let fill = |near: &mut Channel| (0..).find(|_| !near.send(0, [&[7; 960]]).unwrap());
    let held = pairs.each_mut().map(|(near, _)| fill(near).unwrap());
    assert_eq!(held, [512, 64, 32]);

    let (near, far) = &mut pairs[0];
    (0..2).for_each(|_| near.shrink());
    assert!((0..512).all(|_| try_recv(far).is_some_and(|it| it.1 == [7; 960])));
    far.arm().unwrap();
    near.shrink();
    assert_eq!(allocated(near), idle);
    assert_eq!(fill(&mut pair(&connector).0), Some(512));
}

#[test]
fn what_was_sent_outlives_its_sender() {
    let (mut near, mut far) = pair(&Connector::new());
    assert!(near.send(1, [b"last"]).unwrap());
    drop(near);
    assert!(!far.acknowledge());
    assert_eq!(far.arm().unwrap(), Arm::Ready);
    assert_eq!(try_recv(&mut far), Some((1, b"last".to_vec())));
    assert!(matches!(far.arm(), Err(Error::Closed)));
}

#[test]
fn peer_that_never_answers_the_doorbell_blocks_nobody() {
    let (mut near, mut far) = pair(&Connector::new());
    for _ in 0..10_000 {
        // SAFETY: it is the acceptor's sleep word, and one thread has both ends.
        unsafe { far.as_raw().cast::<u8>().add(128).write(1) };
        assert!(near.send(0, [b"ring"]).unwrap());
        assert!(try_recv(&mut far).is_some());
    }
}

#[test]
fn lies_about_a_length_or_a_position_are_errors() {
    let (mut near, mut far) = pair(&Connector::new());
    let words = near.as_raw().cast::<u64>();
    // SAFETY: these are the maker's first header and the acceptor's position.
    unsafe {
        words.add(4096 / 8).write(1 << 31 | (MAX_RECORD as u64 + 1));
        words.add(384 / 8).write(64);
    }
    assert!(matches!(far.peek(), Err(Error::Violation(_))));
    assert!(matches!(near.send(0, [b""]), Err(Error::Violation(_))));
}

#[test]
fn strangers_get_nothing_and_do_not_keep_the_peer_out() {
    let connector = Connector::new();
    let listener = connector.listen().unwrap();
    let address = SocketAddr::from_abstract_name(name_of(listener.ticket())).unwrap();
    let mut strangers = [(); 2].map(|()| UnixStream::connect_addr(&address).unwrap());
    strangers[0].write_all(&[0; 16]).unwrap();
    let mut guessed = listener.ticket().to_bytes();
    guessed[Ticket::LEN - 1] ^= 1;
    let mut guesser = connector.connect(Ticket::from_bytes(guessed)).unwrap();

    let (ticket, mut peer) = (
        listener.ticket(),
        connector.connect(listener.ticket()).unwrap(),
    );
    assert!(listener.accept().unwrap().send(0, [b"private"]).unwrap());
    assert!(try_recv(&mut peer).is_some());
    assert!(!guesser.acknowledge());
    assert!(matches!(guesser.arm(), Err(Error::Closed)));
    for mut stranger in strangers {
        assert_eq!(stranger.read(&mut [0; 64]).unwrap_or(0), 0);
    }
    assert!(matches!(connector.connect(ticket), Err(Error::Unreachable)));
}

#[test]
fn directory_is_left_empty_and_a_link_planted_there_is_not_followed() {
    let folder = tempfile::tempdir().unwrap();
    let long = folder.path().join("x".repeat(200));
    fs::create_dir(&long).unwrap();
    let connector = Connector::new().directory(&long);
    let listener = connector.listen().unwrap();
    let ticket = listener.ticket();
    assert!(long.join(name_of(ticket)).exists());
    assert!(matches!(listener.accept(), Err(Error::NoPeer)));
    assert_eq!(fs::read_dir(&long).unwrap().count(), 0);

    let other_program = folder.path().join("socket");
    let _listener = UnixListener::bind(&other_program).unwrap();
    std::os::unix::fs::symlink(other_program, long.join(name_of(ticket))).unwrap();
    assert!(matches!(connector.connect(ticket), Err(Error::Io { .. })));
}

#[test]
fn record_is_copied_to_any_offset_with_or_without_the_cache() {
    let (mut near, mut far) = pair(&Connector::new());
    let bytes = Vec::from_iter((0..400).map(|number| (number % 251) as u8 + 1));
    assert!(near.send(0, [&bytes]).unwrap());
    let record = far.peek().unwrap().unwrap();
    for caching in [Caching::Keep, Caching::Bypass] {
        for (offset, len) in
            (0..64).flat_map(|offset| [0, 1, 63, 64, 130, 397].map(|len| (offset, len)))
        {
            let target = Region::zeroed(500).into_piece().expose();
            record.copy_to(3..3 + len, &target, offset, caching);
            let mut expected = vec![0; 500];
            expected[offset..][..len].copy_from_slice(&bytes[3..][..len]);
            assert_eq!(target.seal().unwrap().bytes().unwrap(), expected);
        }
    }
}
