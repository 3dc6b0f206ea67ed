//! Registering a body's memory, which is too slow to do under the endpoint's lock.

use crossbeam_channel::Receiver;
use rivelet_core::drive::after_unlock;
use rivelet_core::{Exposed, Frozen};
use rivelet_verbs::{Domain, Failure, Memory, Registered};

pub(super) enum Pinning {
    Cached(Vec<Registered>),
    /// The thread that has the lock registers the views once it has let go of that.
    Started(Receiver<Option<Vec<Registered>>>),
    Failed,
}

impl Pinning {
    /// For a body that the peer is to read through a window.
    pub(super) fn of_source(domain: &Domain, bytes: &Frozen) -> Self {
        if !domain.limits().has_windows {
            return Self::Failed;
        }
        Self::start(
            domain,
            vec![bytes.clone().into()],
            Domain::register_for_grant,
        )
    }

    /// For memory that this side is to read a body into.
    pub(super) fn of_targets(domain: &Domain, targets: &[Exposed]) -> Self {
        let views = targets.iter().cloned().map(Into::into).collect();
        Self::start(domain, views, Domain::register_cached)
    }

    fn start(
        domain: &Domain,
        views: Vec<Memory>,
        register: fn(&Domain, Memory) -> Result<Registered, Failure<Memory>>,
    ) -> Self {
        let found = Vec::from_iter(views.into_iter().map(|view| domain.find_cached(view)));
        if found.iter().all(Result::is_ok) {
            return Self::Cached(found.into_iter().flatten().collect());
        }
        let (domain, (sender, receiver)) = (domain.clone(), crossbeam_channel::bounded(1));
        after_unlock(move || {
            let register = |view: Result<_, _>| view.or_else(|it| register(&domain, it)).ok();
            let pinned = found.into_iter().map(register).collect();
            // It fails only if the link has gone.
            let _ = sender.send(pinned);
        });
        Self::Started(receiver)
    }

    /// Whether [`Self::wait`] would return at once.
    pub(super) fn is_done(&self) -> bool {
        match self {
            Self::Started(receiver) => !receiver.is_empty(),
            Self::Cached(_) | Self::Failed => true,
        }
    }

    /// The views in their order, unless any could not be pinned.
    pub(super) fn wait(self) -> Option<Vec<Registered>> {
        match self {
            Self::Cached(pinned) => Some(pinned),
            Self::Started(receiver) => receiver.recv().ok()?,
            Self::Failed => None,
        }
    }
}
