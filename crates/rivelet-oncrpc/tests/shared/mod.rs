//! Tests that hold on several transports. `streams` and `lab` each run them on their own.

pub(crate) mod bad_messages;
pub(crate) mod budgets;
pub(crate) mod calls;

use std::process::Command;
use std::time::Duration;

use rivelet_oncrpc::{
    Builder, Call, CallHeader, Message, Reply, Request, Requester, Responder, Status, Transport,
};

/// Far longer than anything should take. Only a hang reaches it.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
/// Long enough to see that something is not happening.
pub(crate) const MOMENT: Duration = Duration::from_millis(200);
/// Where the data begins in an echo call, and in its reply.
pub(crate) const IN_CALL: usize = 44;
pub(crate) const IN_REPLY: usize = 28;

/// Declares a test on `$place` for each function of a module.
macro_rules! tests_on {
    ($place:expr, $module:ident: $($name:ident),* $(,)?) => {$(
        #[test]
        fn $name() {
            crate::shared::$module::$name(&$place);
        }
    )*};
}
pub(crate) use tests_on;

macro_rules! call_tests_on {
    ($place:expr) => {
        crate::shared::tests_on!(
            $place, calls:
            handler_and_caller_see_the_same_bytes_in_every_form,
            repeated_call_is_answered_from_a_cache,
            held_call_keeps_its_bytes,
            calls_beyond_the_grant_wait_their_turn,
            late_server_harms_no_later_call,
            dropped_call_frees_its_credit,
            cancelled_call_with_the_only_credit_is_waited_for,
            full_responder_closes_the_longest_idle_for_a_newcomer,
            messages_may_be_mapped_read_only,
            disconnect_fails_that_connections_calls_alone,
            bad_and_oversize_messages_fail_one_call,
            reply_outlives_the_responder,
            queued_calls_leave_in_order_around_those_given_up,
        );
        crate::shared::tests_on!(
            $place, budgets:
            all_connections_share_one_budget_and_small_calls_pass,
            budget_is_granted_in_order_and_nobody_overtakes,
            budget_comes_back_however_a_call_ends,
        );
    };
}
pub(crate) use call_tests_on;

/// A transport, and a host to listen on with it.
pub(crate) struct Place(pub(crate) Builder, pub(crate) String);

impl Place {
    pub(crate) fn new(transport: Transport, host: &str) -> Self {
        Self(Builder::new(transport).allow(host), format!("{host}:0"))
    }

    pub(crate) fn listen(&self, set: impl Fn(Builder) -> Builder) -> Responder {
        set(self.0.clone()).listen(&self.1).unwrap()
    }

    pub(crate) fn connect(&self, to: &Responder) -> Requester {
        self.0.connect(to.local_addr()).unwrap().wait().unwrap()
    }

    /// One call has been answered, so the requester has its full credit.
    pub(crate) fn pair(&self, set: impl Fn(Builder) -> Builder) -> (Requester, Responder) {
        let responder = self.listen(set);
        let requester = self.connect(&responder);
        assert_alive(&requester, &responder);
        (requester, responder)
    }
}

/// Runs the calling test again in a process of its own, after the shell command `limit`. Returns
/// whether this is that process.
pub(crate) fn is_alone(limit: &str) -> bool {
    if std::env::var_os("IS_ALONE").is_some() {
        return true;
    }
    let output = Command::new("sh")
        .args([
            "-ec",
            &format!(r#"{limit}; exec unshare --user "$@""#),
            "sh",
        ])
        .arg(std::env::current_exe().unwrap())
        .args(["--exact", std::thread::current().name().unwrap()])
        // Each further arena would reserve address space.
        .envs([("IS_ALONE", "1"), ("MALLOC_ARENA_MAX", "1")])
        .output()
        .unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(report.contains("1 passed"), "{output:?}");
    false
}

pub(crate) fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let mut block = [0; 509];
    fastrand::Rng::with_seed(seed as u64).fill(&mut block);
    block.repeat(len.div_ceil(block.len()))[..len].to_vec()
}

/// The arguments of an echo, which are also its results: an `opaque<>`, and a word after it.
pub(crate) fn echo_body(data: &[u8]) -> Vec<u8> {
    [
        &(data.len() as u32).to_be_bytes(),
        data,
        &[0; 3][..data.len().wrapping_neg() % 4],
        b"tail",
    ]
    .concat()
}

/// An echo with nothing marked.
pub(crate) fn plain_echo(requester: &Requester, data: &[u8]) -> Request {
    requester
        .request(&CallHeader::new(400_000, 1, 1), &echo_body(data))
        .unwrap()
}

pub(crate) fn locate(reply: &[u8]) -> Option<usize> {
    matches!(Status::decode(reply), Ok((Status::Success, _))).then_some(IN_REPLY)
}

/// An echo whose data may be placed directly both ways.
pub(crate) fn echo(requester: &Requester, data: &[u8]) -> Request {
    plain_echo(requester, data)
        .direct(IN_CALL..IN_CALL + data.len())
        .direct_result(data.len(), locate)
}

pub(crate) fn echo_reply(call: &[u8]) -> Message {
    let mut reply = Vec::new();
    Status::Success.encode(
        u32::from_be_bytes(call[..4].try_into().unwrap()),
        &mut reply,
    );
    reply.extend(CallHeader::decode(call).unwrap().1);
    let len = u32::from_be_bytes(reply[IN_REPLY - 4..IN_REPLY].try_into().unwrap()) as usize;
    Message::from(reply).direct(IN_REPLY..IN_REPLY + len)
}

pub(crate) fn next(responder: &Responder) -> Call {
    responder
        .next_call()
        .wait_timeout(PATIENCE)
        .expect("no call came")
        .unwrap()
}

pub(crate) fn answer(call: Call) {
    let reply = echo_reply(call.bytes());
    call.reply(reply).unwrap();
}

#[track_caller]
pub(crate) fn assert_echoed(reply: Result<Reply, rivelet_oncrpc::Error>, data: &[u8]) {
    assert!(
        reply.unwrap().results().unwrap() == echo_body(data),
        "{} bytes were changed",
        data.len()
    );
}

pub(crate) fn assert_alive(requester: &Requester, responder: &Responder) {
    let response = requester.call(echo(requester, b"alive"));
    answer(next(responder));
    assert_echoed(response.wait(), b"alive");
}
