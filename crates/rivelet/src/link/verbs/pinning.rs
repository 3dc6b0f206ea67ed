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
    /// This side will write it.
    ToWrite(Registered),
}

/// Where a body lands, unless it is copied.
#[derive(Default)]
pub(super) enum Landing {
    #[default]
    Copied,
    /// To be read into, or to be given windows.
    Registered(Vec<Registered>),
    /// Open to the peer's writes, in the connection's private domain.
    Open(Vec<OpenRegion>),
}

/// For a body that this side writes.
pub(super) fn pin_push(domain: &Domain, bytes: &Frozen) -> Unlocked<Source> {
    let memory = match domain.find_cached(bytes.clone()) {
        Ok(view) => return Unlocked::Done(Source::ToWrite(view)),
        Err(memory) if domain.is_worth_pinning(&memory) => memory,
        Err(_) => return Unlocked::Done(Source::Copied),
    };
    let domain = domain.clone();
    Unlocked::start(move || {
        (domain.register_cached(memory)).map_or(Source::Copied, Source::ToWrite)
    })
}

/// For a body that the peer writes, on a device that has no windows.
pub(super) fn open_targets(private: &Domain, targets: &[Exposed]) -> Unlocked<Landing> {
    if targets.iter().map(Exposed::len).sum::<usize>() < targets.len() * COST_OF_PINNING {
        return Unlocked::Done(Landing::Copied);
    }
    let (private, targets) = (private.clone(), targets.to_vec());
    Unlocked::start(move || {
        let open = |target| private.open_leaving_room(target, Access::WRITE).ok();
        let all: Option<_> = targets.into_iter().map(open).collect();
        all.map_or(Landing::Copied, Landing::Open)
    })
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

pub(super) fn pin_targets(domain: &Domain, targets: &[Exposed]) -> Unlocked<Landing> {
    let found = Vec::from_iter(targets.iter().map(|it| domain.find_cached(it.clone())));
    let missing = || found.iter().filter_map(|it| it.as_ref().err());
    if missing().next().is_none() {
        return Unlocked::Done(Landing::Registered(found.into_iter().flatten().collect()));
    }
    // Each is asked about, so that each region's copies add up.
    let is_worth_it = |any, memory: &Memory| domain.is_worth_pinning(memory) | any;
    if !missing().fold(false, is_worth_it) {
        return Unlocked::Done(Landing::Copied);
    }
    let domain = domain.clone();
    Unlocked::start(move || {
        let register = |view: Result<_, _>| view.or_else(|it| domain.register_cached(it)).ok();
        let all: Option<_> = found.into_iter().map(register).collect();
        all.map_or(Landing::Copied, Landing::Registered)
    })
}
