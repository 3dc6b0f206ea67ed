//! How much memory an input makes a target take.

use std::alloc::System;

use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

pub(crate) struct Meter(Region<'static, System>);

impl Meter {
    pub(crate) fn start() -> Self {
        Self(Region::new(ALLOCATOR))
    }

    /// Counts memory that has been freed since, too.
    pub(crate) fn assert_took_at_most(&self, limit: usize) {
        let took = self.0.change().bytes_allocated;
        assert!(took <= limit, "it allocated {took} bytes, over {limit}");
    }

    pub(crate) fn assert_holds_at_most(&self, limit: usize) {
        let change = self.0.change();
        let holds = (change.bytes_allocated).saturating_sub(change.bytes_deallocated);
        assert!(holds <= limit, "it holds {holds} bytes, over {limit}");
    }
}
