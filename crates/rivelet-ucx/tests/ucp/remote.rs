use rivelet_ucx::Problem;
use rivelet_ucx::Region;
use rivelet_ucx::{
    AsyncWorker, Atomic, Context, EndpointOptions, Error, Memory, MemoryKey, RemoteMemory, Version,
};

use crate::support::{
    Finish, LONG, Ledger, Pair, SIZES, has_atomics_with_error_handling, pattern, shared_memory, tcp,
};

const SIZE: usize = LONG + 100;

/// Runs `test` on each transport, with memory that was mapped and memory that UCX allocated.
fn with_memory(test: impl Fn(&Pair, &Memory, &RemoteMemory)) {
    with_memory_of(Pair::each(), test);
}

fn with_memory_of(
    pairs: impl IntoIterator<Item = Pair>,
    test: impl Fn(&Pair, &Memory, &RemoteMemory),
) {
    for pair in pairs {
        let mapped = pair.context.map(Region::zeroed(SIZE).into_piece().expose());
        for memory in [mapped.unwrap(), pair.context.allocate(SIZE).unwrap()] {
            // SAFETY: the bytes are a real key's.
            let key = unsafe { MemoryKey::from_bytes(&memory.key().unwrap().to_bytes()) }.unwrap();
            let remote = pair.to_far.unpack(&key).unwrap();
            assert_eq!((memory.size(), remote.size()), (SIZE, SIZE));
            test(&pair, &memory, &remote);
            pair.to_far.flush().done();
            // SAFETY: the one peer has flushed.
            unsafe { memory.unmap() };
        }
    }
}

fn read(memory: &Memory, offset: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    memory.copy_out(offset, &mut bytes).unwrap();
    bytes
}

#[test]
fn put_changes_only_its_range() {
    with_memory(|pair, memory, remote| {
        for len in SIZES {
            remote.put(7, pattern(len)).done();
            pair.to_far.flush().done();
            assert!(read(memory, 0, len + 9) == [&[0; 7], &pattern(len)[..], &[0; 2]].concat());
        }
    });
}

#[test]
fn get_reads_its_range() {
    with_memory(|_, memory, remote| {
        memory.copy_in(7, &pattern(LONG)).unwrap();
        for len in SIZES {
            assert!(remote.get(7, vec![9; len]).done() == pattern(len));
        }
    });
}

#[test]
fn implicit_operations_are_completed_by_either_flush() {
    with_memory(|pair, memory, remote| {
        for flush in [
            |pair: &Pair| pair.to_far.flush(),
            |pair: &Pair| pair.near.flush(),
        ] {
            for len in SIZES {
                memory.copy_in(0, &vec![0; len]).unwrap();
                remote.put_implicit(0, pattern(len)).unwrap();
                flush(pair).done();
                assert!(read(memory, 0, len) == pattern(len));

                let target = Region::zeroed(len).into_piece().expose();
                remote.get_implicit(0, target.clone()).unwrap();
                flush(pair).done();
                assert!(target.seal().unwrap().bytes().unwrap() == pattern(len));
            }
        }
    });
}

#[test]
fn fence_orders_a_short_put_after_a_long_one() {
    with_memory(|pair, memory, remote| {
        remote.put_implicit(0, vec![1; LONG]).unwrap();
        pair.near.fence().unwrap();
        remote.put_implicit(LONG - 1, [2]).unwrap();
        pair.to_far.flush().done();
        assert_eq!(read(memory, LONG - 2, 3), [1, 2, 0]);
    });
}

#[test]
fn atomics_give_the_old_word_and_leave_the_new() {
    macro_rules! check {
        ($remote:ident, $offset:literal, $word:ty) => {
            const HIGH: $word = 1 << (<$word>::BITS - 1);
            let steps = [
                (Atomic::Swap(HIGH + 5), 0),
                (Atomic::Add(HIGH + 7), HIGH + 5),
                (Atomic::Or(HIGH | 3), 12),
                (Atomic::And(HIGH | 6), HIGH | 15),
                (Atomic::Xor(3), HIGH | 6),
                (
                    Atomic::CompareSwap {
                        expected: 5,
                        new: 1,
                    },
                    HIGH | 5,
                ),
                (
                    Atomic::CompareSwap {
                        expected: HIGH | 5,
                        new: 77,
                    },
                    HIGH | 5,
                ),
            ];
            for (change, before) in steps {
                assert_eq!(
                    $remote.atomic::<$word>($offset, change).done(),
                    before,
                    "{change:?}"
                );
            }
        };
    }
    with_memory_of(
        [shared_memory, tcp].map(Pair::for_atomics),
        |_, memory, remote| {
            {
                check!(remote, 8, u64);
            }
            {
                check!(remote, 20, u32);
            }
            let expected = [
                &[0; 8][..],
                &77u64.to_ne_bytes(),
                &[0; 4],
                &77u32.to_ne_bytes(),
                &[0; 4],
            ];
            assert_eq!(read(memory, 0, 28), expected.concat());
        },
    );
}

#[test]
fn atomic_operation_that_ucx_lacks_is_refused_and_spares_the_endpoint() {
    with_memory(|_, _, remote| {
        let expected = if has_atomics_with_error_handling() {
            Ok(0)
        } else {
            Err(Error::NoAtomics(Version::current()))
        };
        assert_eq!(remote.atomic(0, Atomic::Add(0u64)).ended(), expected);
        assert_eq!(remote.get(0, vec![9]).done(), [0]);
    });
}

#[test]
fn bitwise_changes_from_many_threads_lose_nothing() {
    with_memory_of(
        [shared_memory, tcp].map(Pair::for_atomics),
        |_, _, remote| {
            std::thread::scope(|scope| {
                for first in [0, 8, 16, 24] {
                    scope.spawn(move || {
                        (first..first + 8)
                            .for_each(|bit| _ = remote.atomic(0, Atomic::Xor(1u32 << bit)).done())
                    });
                }
            });
            assert_eq!(remote.get(0, vec![0; 5]).done(), [255, 255, 255, 255, 0]);
        },
    );
}

#[test]
fn range_is_checked_before_anything_is_sent() {
    with_memory(|pair, memory, remote| {
        for offset in [SIZE - 3, SIZE + 1, usize::MAX - 1] {
            let target = Region::zeroed(4).into_piece().expose();
            for error in [
                remote.put(offset, [1; 4]).error(),
                remote.put_implicit(offset, [1; 4]).unwrap_err(),
                remote.get(offset, vec![0; 4]).error(),
                remote.get_implicit(offset, target).unwrap_err(),
                remote.atomic(offset, Atomic::Add(1u32)).error(),
                memory.copy_in(offset, &[1; 4]).unwrap_err(),
                memory.copy_out(offset, &mut [0; 4]).unwrap_err(),
            ] {
                assert_eq!(
                    error.to_string(),
                    format!(
                        "4 bytes at offset {offset} are outside the {SIZE} bytes that are mapped"
                    )
                );
            }
        }
        let error = remote.atomic(4, Atomic::Add(1u64)).error();
        assert!(
            matches!(error, Error::Misaligned { width: 8, .. }),
            "{error}"
        );
        remote.put(SIZE - 1, [1]).done();
        pair.to_far.flush().done();
        assert_eq!(read(memory, SIZE - 4, 4), [0, 0, 0, 1]);
    });
}

#[test]
fn memory_whose_key_was_packed_stays_until_it_is_unmapped() {
    let (context, ledger) = (shared_memory(), Ledger::default());
    let [private, shared, finished] =
        [(); 3].map(|()| context.map(ledger.target(100).expose()).unwrap());
    assert_ne!(shared.key().unwrap(), finished.key().unwrap());
    drop((private, shared, context));
    assert_eq!(ledger.alive(), 2);
    // SAFETY: no peer was given the key.
    unsafe { finished.unmap() };
    assert_eq!(ledger.alive(), 1);
}

#[test]
fn empty_memory_works_and_impossible_memory_is_an_error() {
    for pair in Pair::each() {
        let mapped = pair.context.map(Region::zeroed(0).into_piece().expose());
        for memory in [mapped.unwrap(), pair.context.allocate(0).unwrap()] {
            let remote = pair.to_far.unpack(&memory.key().unwrap()).unwrap();
            remote.put(0, []).done();
            assert!(matches!(
                remote.put(0, [1]).error(),
                Error::OutOfRange { .. }
            ));
        }
        assert!(matches!(
            pair.context.allocate(usize::MAX),
            Err(Error::TooLong { .. })
        ));
    }
}

#[test]
fn damaged_key_never_reaches_ucx() {
    let mut bytes = shared_memory()
        .allocate(8)
        .unwrap()
        .key()
        .unwrap()
        .to_bytes();
    let problem = |bytes: &[u8]| {
        // SAFETY: no result is unpacked.
        unsafe { MemoryKey::from_bytes(bytes) }
            .unwrap_err()
            .problem()
    };
    assert_eq!(problem(&bytes[..bytes.len() - 1]), Problem::Cut);
    bytes[20] ^= 1;
    assert_eq!(problem(&bytes), Problem::Damaged);
}

#[test]
fn missing_feature_is_named() {
    let context = Context::builder().transports("posix").build().unwrap();
    let worker = AsyncWorker::new(&context).unwrap();
    let endpoint = worker
        .connect(&worker.address().unwrap(), EndpointOptions::new())
        .unwrap();
    let key = shared_memory().allocate(8).unwrap().key().unwrap();
    for (error, feature) in [
        (endpoint.send_tagged(0, "").error(), "tags"),
        (worker.recv_tagged(0, 0, vec![0]).error(), "tags"),
        (worker.probe_tagged(0, 0).error(), "tags"),
        (endpoint.send_stream("").error(), "streams"),
        (endpoint.recv_stream(vec![0]).error(), "streams"),
        (context.allocate(8).unwrap_err(), "remote_memory"),
        (endpoint.unpack(&key).unwrap_err(), "remote_memory"),
    ] {
        assert_eq!(error, Error::Feature(feature));
    }
}
