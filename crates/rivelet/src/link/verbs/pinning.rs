//! Whether a body's memory is registered, and how, or else copied.

use rivelet_core::{Exposed, Frozen};
use rivelet_verbs::{Access, COST_OF_PINNING, Domain, Error, Memory, OpenRegion, Registered};

use super::unlocked::Unlocked;

/// How the peer gets a body's bytes.
#[derive(Default)]
pub(super) enum Source {
    #[default]
    Copied,
    /// It only lacks a window.
    Registered(Registered),
    /// Just its bytes, in the connection's private domain.
    Open(OpenRegion),
}

/// `private` is the domain that only this connection's peer can reach, if there is one.
pub(super) fn pin_source(
    shared: &Domain,
    private: Option<&Domain>,
    bytes: &Frozen,
) -> Unlocked<Source> {
    // No registration there outlasts its request.
    let private = private.filter(|_| bytes.len() >= COST_OF_PINNING).cloned();
    let wants_window = shared.limits().has_windows
        && match shared.find_cached(bytes.clone()) {
            Ok(view) if view.can_be_granted() => return Unlocked::Done(Source::Registered(view)),
            Ok(_) => false,
            Err(memory) => shared.is_worth_pinning(&memory),
        };
    if !wants_window && private.is_none() {
        return Unlocked::Done(Source::Copied);
    }
    let (shared, bytes) = (shared.clone(), bytes.clone());
    Unlocked::start(move || {
        let memory = match shared.register_for_grant(bytes) {
            Ok(view) => return Source::Registered(view),
            Err(it) if matches!(it.error(), Error::MemlockLimit { .. }) => return Source::Copied,
            Err(it) => it.into_inner(),
        };
        let open = private.and_then(|it| it.open_leaving_room(memory, Access::READ).ok());
        open.map_or(Source::Copied, Source::Open)
    })
}

/// The views to read a body into, in their order, unless it is to be copied.
pub(super) fn pin_targets(
    domain: &Domain,
    targets: &[Exposed],
) -> Unlocked<Option<Vec<Registered>>> {
    let found = Vec::from_iter(targets.iter().map(|it| domain.find_cached(it.clone())));
    let missing = || found.iter().filter_map(|it| it.as_ref().err());
    if missing().next().is_none() {
        return Unlocked::Done(Some(found.into_iter().flatten().collect()));
    }
    // Each is asked about, so that each region's copies add up.
    let is_worth_it = |any, memory: &Memory| domain.is_worth_pinning(memory) | any;
    if !missing().fold(false, is_worth_it) {
        return Unlocked::Done(None);
    }
    let domain = domain.clone();
    Unlocked::start(move || {
        let register = |view: Result<_, _>| view.or_else(|it| domain.register_cached(it)).ok();
        found.into_iter().map(register).collect()
    })
}
