//! Limits on the memory of frames that wait for earlier ones, or for their acknowledgement.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::MAX_KEPT;

const PER_ENDPOINT: usize = 256 << 20;
/// After a failover, all that the peer keeps can be here twice.
const PER_CONNECTION: usize = 3 * MAX_KEPT;

/// What all of an endpoint's connections hold. Clones are the same.
#[derive(Clone, Default)]
pub struct HoldingSpace(Arc<AtomicUsize>);

#[cfg(test)]
impl HoldingSpace {
    pub(crate) fn use_up(&self) {
        self.0.store(PER_ENDPOINT, Relaxed);
    }
}

/// What one of them does.
#[derive(Clone)]
pub(super) struct Share(Arc<(AtomicUsize, HoldingSpace)>);

/// It gives its bytes back when it is dropped.
pub(super) struct Reservation(Share, usize);

impl Share {
    pub(super) fn of(space: HoldingSpace) -> Self {
        Self(Arc::new((0.into(), space)))
    }

    pub(super) fn reserve(&self, len: usize) -> Option<Reservation> {
        let (own, all) = &*self.0;
        let totals = [own, &all.0].map(|it| it.fetch_add(len, Relaxed) + len);
        let reservation = Reservation(self.clone(), len);
        (totals[0] <= PER_CONNECTION && totals[1] <= PER_ENDPOINT).then_some(reservation)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let (own, all) = &*self.0.0;
        own.fetch_sub(self.1, Relaxed);
        all.0.fetch_sub(self.1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn connection_and_endpoint_are_each_bounded() {
        let space = HoldingSpace::default();
        let shares = [(); 6].map(|()| Share::of(space.clone()));
        let mut taken = Vec::from_iter(shares.iter().map(|it| it.reserve(PER_CONNECTION)));
        assert!(taken[4].is_some() && taken[5].is_none());
        assert!(shares[0].reserve(1).is_none());
        taken[0] = None;
        assert!(shares[5].reserve(PER_CONNECTION).is_some());
    }
}
