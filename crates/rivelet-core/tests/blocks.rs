//! The pool of blocks.

use std::thread;
use std::time::Duration;

use rivelet_core::{BlockError, BlockPool, Piece, Region, TakeBlocks};

fn poll(take: &mut TakeBlocks) -> Option<Vec<Piece>> {
    take.wait_timeout(Duration::ZERO).map(Result::unwrap)
}

#[test]
fn taking_is_all_or_nothing() {
    let pool = BlockPool::new(4, 10).unwrap();
    let three = pool.try_take(3).unwrap();
    assert_eq!(pool.try_take(2).unwrap_err(), BlockError::WouldBlock);
    assert_eq!((three[2].len(), pool.available()), (10, 1));
    assert_eq!(
        pool.take(5).wait().unwrap_err().to_string(),
        "5 blocks were asked for, and the whole pool has 4"
    );
}

#[test]
fn pool_that_cannot_be_is_refused() {
    for (count, size) in [(0, 1), (1, 0)] {
        assert_eq!(BlockPool::new(count, size).unwrap_err(), BlockError::Empty);
    }
    let huge = BlockPool::new(usize::MAX, 2).unwrap_err();
    assert!(matches!(huge, BlockError::OutOfMemory(_)));
}

#[test]
fn waiters_are_served_in_order_and_one_that_leaves_passes_its_turn_on() {
    let pool = BlockPool::new(4, 1).unwrap();
    let mut held = pool.try_take(3).unwrap();
    let [mut large, mut middle, mut small] = [4, 2, 1].map(|count| pool.take(count));
    assert!(
        [&mut large, &mut middle, &mut small]
            .map(poll)
            .iter()
            .all(Option::is_none)
    );
    held.pop();
    assert_eq!(pool.try_take(1).unwrap_err(), BlockError::WouldBlock);

    drop(large);
    assert!(poll(&mut small).is_none() && pool.available() == 0);
    // The blocks that were set aside for it go to the next.
    drop(middle);
    assert_eq!((poll(&mut small).unwrap().len(), pool.available()), (1, 1));
}

#[test]
fn block_returns_after_its_last_part_and_view() {
    let pool = BlockPool::new(1, 8).unwrap();
    let mut block = pool.try_take(1).unwrap().remove(0);
    let (front, back) = (block.split_to(4).expose(), block.freeze());
    let view = back.slice(1..);
    drop((front, back));
    assert_eq!(pool.available(), 0);
    drop(view);
    assert_eq!(pool.available(), 1);
}

#[test]
fn block_never_holds_what_it_held_before() {
    let pool = BlockPool::over(Region::new(vec![7u8; 25]), 10).unwrap();
    for _ in 0..2 {
        for mut block in pool.try_take(pool.capacity()).unwrap() {
            assert_eq!(block.bytes().unwrap(), [0; 10]);
            block.bytes_mut().unwrap().fill(9);
            assert!(block.into_owner::<Vec<u8>>().is_err());
        }
    }
}

#[test]
fn threads_never_share_a_block_or_miss_a_return() {
    let pool = &BlockPool::new(7, 64).unwrap();
    thread::scope(|scope| {
        for mark in 1..=5 {
            scope.spawn(move || {
                for _ in 0..2000 {
                    let mut blocks = pool.take(mark.into()).wait().unwrap();
                    for block in &mut blocks {
                        block.bytes_mut().unwrap().fill(mark);
                    }
                    thread::yield_now();
                    assert!(blocks.iter().all(|it| it.bytes().unwrap() == [mark; 64]));
                }
            });
        }
    });
    assert_eq!(pool.available(), 7);
}
