//! What each role does about a message, and credits.

use rivelet_rpcrdma::{
    Body, Chunks, Credits, Header, ReadSegment, Screening, Segment, View, Violation, check_reply,
    grant, screen_call, screen_reply,
};

use crate::{bytes, encoded, golden, linux_messages, segment};

const MAX_CALL: u64 = 2 << 20;

fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_be_bytes()).collect()
}

fn call(body: fn(Chunks) -> Body, reads: &[(u32, u32)]) -> Vec<u8> {
    let reads = reads
        .iter()
        .map(|&(position, length)| ReadSegment {
            position,
            segment: segment(1, length, 0),
        })
        .collect();
    let header = Header::new(
        7,
        1,
        body(Chunks {
            reads,
            reply: Some(vec![]),
            ..Chunks::default()
        }),
    );
    encoded(
        &header,
        &words(if matches!(header.body, Body::Msg(_)) {
            &[7, 0, 2]
        } else {
            &[]
        }),
    )
}

#[test]
fn responder_drops_what_it_must_not_answer() {
    for message in [
        bytes(golden::NULL_CALL)[..27].to_vec(),
        words(&[7, 1, 1, 3, 0, 0, 0]),
        words(&[7, 1, 1, 4, 1, 1, 1]),
        words(&[7, 1, 1, 4, 9, 0, 0]),
    ] {
        assert!(matches!(screen_call(&message, MAX_CALL), Screening::Drop));
    }
}

#[test]
fn responder_rejects_the_rest_with_the_golden_errors() {
    let rejected = |message: &[u8]| match screen_call(message, MAX_CALL) {
        Screening::Reject(rejection) => {
            (encoded(&rejection.answer(64), &[]), rejection.to_string())
        }
        other => panic!("{other:?}"),
    };
    assert_eq!(
        rejected(&words(&[8, 2, 1, 0, 0, 0, 0])).0,
        bytes(golden::ERR_VERS)
    );
    let cases = [
        (words(&[7, 1, 1, 2, 0, 0, 0]), "is retired"),
        (words(&[7, 1, 1, 9, 0, 0, 0]), "9 is not"),
        (words(&[7, 1, 1, 0, 1, 0, 0]), "cut short"),
        (bytes(golden::BARE_NOMSG), "no chunk at all"),
        (
            words(&[7, 1, 1, 0, 0, 0, 0, 8, 0]),
            "does not begin with the header's XID",
        ),
        (call(Body::Msg, &[(6, 4)]), "not a multiple of 4"),
        (call(Body::Msg, &[(16, 4)]), "past the payload"),
        (call(Body::Msg, &[(8, 5), (12, 4)]), "inside another chunk"),
        (
            call(Body::Msg, &[(0, 4)]),
            "RDMA_MSG has a read chunk at position 0",
        ),
        (call(Body::NoMsg, &[(4, 4)]), "no read chunk at position 0"),
        (call(Body::NoMsg, &[]), "no read chunk at position 0"),
        (
            call(Body::Msg, &[(12, u32::MAX), (12, 2)]),
            "larger than this responder takes",
        ),
    ];
    for (message, why) in cases {
        let (answer, text) = rejected(&message);
        assert!(
            answer == bytes(golden::ERR_CHUNK) && text.contains(why),
            "{text}"
        );
    }
}

#[test]
fn linux_calls_are_accepted_and_its_replies_answer_them() {
    let (calls, replies): (Vec<_>, Vec<_>) = linux_messages()
        .into_iter()
        .partition(|(entry, _)| entry["sender"] == "linux-client");
    let mut answered = 0;
    for (entry, message) in &calls {
        let Screening::Accept(call) = screen_call(message, MAX_CALL) else {
            panic!("{}", entry["name"])
        };
        let (Body::Msg(offered) | Body::NoMsg(offered)) = call.to_header().body else {
            unreachable!()
        };
        for reply in replies
            .iter()
            .map(|(_, message)| screen_reply(message).unwrap())
            .filter(|reply| reply.xid() == call.xid())
        {
            assert_eq!(check_reply(&reply, &offered), Ok(()), "{}", entry["name"]);
            answered += 1;
        }
    }
    assert_eq!(answered, 3, "the captures hold this many pairs");
}

#[test]
fn requester_takes_the_short_error_and_drops_what_does_not_decode() {
    assert!(
        screen_reply(&bytes(golden::ERR_CHUNK))
            .unwrap()
            .error()
            .is_some()
    );
    assert!(
        [
            &[7, 1, 1, 2, 0, 0, 0][..],
            &[7, 1, 1, 3],
            &[7, 1, 1, 4, 9],
            &[7, 1, 1]
        ]
        .iter()
        .all(|message| screen_reply(&words(message)).is_none())
    );
}

#[test]
fn echo_must_be_the_offer_filled_in_order() {
    let offer = [segment(1, 100, 10), segment(2, 100, 20)];
    let offered = Chunks {
        writes: vec![offer.to_vec()],
        reply: Some(offer.to_vec()),
        ..Chunks::default()
    };
    let filled = |lengths: [u32; 2]| {
        Vec::from_iter(
            offer
                .iter()
                .zip(lengths)
                .map(|(&segment, length)| Segment { length, ..segment }),
        )
    };
    let judge = |body: fn(Chunks) -> Body, writes, reply| {
        let message = encoded(
            &Header::new(
                7,
                1,
                body(Chunks {
                    reads: vec![],
                    writes,
                    reply,
                }),
            ),
            &words(&[7, 1]),
        );
        check_reply(&View::decode(&message).unwrap(), &offered)
    };
    for echo in [filled([100, 1]), filled([0, 0]), vec![]] {
        assert_eq!(judge(Body::Msg, vec![echo], Some(filled([0, 0]))), Ok(()));
    }
    let wrong = [
        vec![filled([100, 101])],
        vec![filled([99, 1])],
        vec![vec![offer[1], offer[0]]],
        vec![vec![offer[0]]],
        vec![],
        vec![vec![]; 2],
    ];
    assert!(
        wrong
            .into_iter()
            .all(|writes| judge(Body::Msg, writes, None) == Err(Violation::EchoDiffers))
    );
    assert_eq!(
        judge(Body::NoMsg, vec![vec![]], Some(filled([8, 0]))),
        Ok(())
    );
    assert_eq!(
        judge(Body::NoMsg, vec![vec![]], Some(filled([0, 0]))),
        Err(Violation::MisplacedReply)
    );
    assert_eq!(
        judge(Body::Msg, vec![vec![]], Some(filled([8, 0]))),
        Err(Violation::MisplacedReply)
    );
}

#[test]
fn violations_are_listed_without_a_role() {
    let violations = |message: &[u8]| View::decode(message).unwrap().violations();
    assert_eq!(
        violations(&bytes(golden::THREE_CHUNKS)),
        [Violation::XidMismatch]
    );
    assert_eq!(
        violations(&[&bytes(golden::BARE_NOMSG)[..], &[0; 4]].concat()),
        [Violation::StrayBytes, Violation::NoChunks]
    );
    assert_eq!(
        violations(&words(&[7, 1, 0, 0, 1, 8, 1, 1, 0, 0, 0, 0, 0, 7, 1])),
        [Violation::ReadListInReply, Violation::NoCredit]
    );
    assert!(
        [
            golden::NULL_CALL,
            golden::WRITE_CALL,
            golden::READ_REPLY,
            golden::ERR_VERS
        ]
        .iter()
        .all(|hex| violations(&bytes(hex)).is_empty())
    );
}

#[test]
fn grant_is_at_least_one_and_at_most_what_is_posted() {
    assert_eq!(
        [0, 1, 40, u32::MAX].map(|asked| grant(asked, 64)),
        [1, 1, 40, 64]
    );
}

#[test]
fn credits_are_a_limit_that_can_fall_but_never_stops_progress() {
    let mut credits = Credits::new(8);
    let spend_all =
        |credits: &mut Credits| std::iter::from_fn(|| credits.try_spend().then_some(())).count();
    assert_eq!(spend_all(&mut credits), 1);
    credits.handle_reply(64);
    assert_eq!(spend_all(&mut credits), 8);
    for _ in 0..7 {
        credits.handle_reply(0);
        assert_eq!(credits.available(), 0);
    }
    credits.handle_reply(0);
    assert_eq!(spend_all(&mut credits), 1);
}
