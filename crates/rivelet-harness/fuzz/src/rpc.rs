//! RPC-over-RDMA, its two framings, ONC RPC's headers and the marking of NFSv3.

use arbitrary::Result;
use rivelet_oncrpc::{CallHeader, Request, Status, nfs3};
use rivelet_rpcrdma::{
    Body, CallPlan, PrivateData, Screening, Source, View, check_reply, cut, fill, put_back, record,
    screen_call, screen_reply, stream,
};

use crate::memory::Meter;

const LIMIT: usize = 1 << 20;

/// The input is a message, and then perhaps this and its reply.
const SEPARATOR: &[u8] = b"<REPLY>";

pub fn run(input: &[u8]) -> Result<()> {
    let meter = Meter::start();
    let at = (input.windows(SEPARATOR.len())).position(|window| window == SEPARATOR);
    let (call, reply) = at.map_or((input, input), |at| {
        (&input[..at], &input[at + SEPARATOR.len()..])
    });
    transport(call, reply);
    framings(call);
    let payload = |message| View::decode(message).map_or(message, |view| view.payload());
    remote_call(payload(call), payload(reply));
    placement(call, reply);

    let private = PrivateData::find(call);
    assert_eq!(PrivateData::find(&private.encode()), private);
    meter.assert_took_at_most(LIMIT);
    Ok(())
}

fn transport(call: &[u8], reply: &[u8]) {
    let screening = screen_call(call, LIMIT as u64);
    let Ok(view) = View::decode(call) else {
        return assert!(!matches!(screening, Screening::Accept(_)));
    };
    let (header, mut again) = (view.to_header(), Vec::new());
    header.encode(&mut again);
    assert_eq!(again.len(), header.encoded_len());
    again.extend(view.payload());
    let read_again = View::decode(&again).unwrap();
    assert_eq!(read_again.to_header(), header);
    // Writing drops stray bytes, and nothing else.
    let violations = view.violations();
    assert!((read_again.violations().iter()).all(|kept| violations.contains(kept)));

    if let Ok(plan) = CallPlan::new(&view, LIMIT as u64) {
        assert!(plan.size() <= LIMIT as u64);
        for part in plan.parts() {
            let len = match &part.source {
                Source::Inline(range) => view.payload()[range.clone()].len() as u64,
                Source::Remote(segment) => segment.length.into(),
            };
            assert!(part.at + len <= plan.size());
        }
    }
    for chunk in view.writes() {
        let (room, len) = (chunk.total(), reply.len() as u64);
        let filled = fill(chunk, len).map(|echo| echo.iter().map(|it| u64::from(it.length)).sum());
        assert_eq!(filled, (len <= room).then_some(len));
    }
    if let (Body::Msg(offered) | Body::NoMsg(offered), Some(reply)) =
        (&header.body, screen_reply(reply))
        && reply.error().is_none()
        && check_reply(&reply, offered).is_ok()
    {
        // An echo that claimed more than was offered would have the requester read past its buffer.
        for (echo, offer) in reply.writes().zip(&offered.writes) {
            assert!(echo.total() <= offer.iter().map(|it| u64::from(it.length)).sum());
        }
    }
}

/// A whole frame is found by its own bytes, and not by fewer.
fn framings(bytes: &[u8]) {
    if let Ok(Some(record)) = record::read(bytes, LIMIT) {
        let read = |len| record::read(&bytes[..len], LIMIT).unwrap();
        assert_eq!(read(record.used()).unwrap().message(), record.message());
        assert!(read(record.used() - 1).is_none());
    }
    for bytes in [bytes, &[b"RVL1", bytes].concat()] {
        if let Ok(Some(frame)) = stream::read(bytes, LIMIT) {
            let read = |len| stream::read(&bytes[..len], LIMIT).unwrap();
            assert_eq!(read(frame.used()).unwrap().message(), frame.message());
            assert!(read(frame.used() - 1).is_none());
        }
    }
}

fn remote_call(call: &[u8], reply: &[u8]) {
    let mut again = Vec::new();
    if let Ok((header, arguments)) = CallHeader::decode(call)
        && header.encode(1, &mut again).is_ok()
    {
        again.extend(arguments);
        assert_eq!(CallHeader::decode(&again), Ok((header, arguments)));
    }
    if let Ok((status, _)) = Status::decode(reply) {
        again.clear();
        status.encode(1, &mut again);
        assert_eq!(Status::decode(&again).unwrap().0, status);
    }
    assert_eq!(nfs3::mark_call(Request::new(call)).bytes(), call);
    // Its marks are private, so only a panic or an allocation can show here.
    drop(nfs3::mark_reply(call, reply));
}

/// `marks` holds the start and the length of each item to cut out of `message`.
fn placement(message: &[u8], marks: &[u8]) {
    let pairs = marks.as_chunks().0.iter().take(marks.len() % 4);
    let items =
        Vec::from_iter(pairs.map(|&[at, len]| at.into()..usize::from(at) + usize::from(len)));
    let mut reduced = Vec::new();
    if cut(message, &items, &mut reduced).is_ok() {
        let taken = Vec::from_iter(
            items
                .iter()
                .map(|item| (item.start, &message[item.clone()])),
        );
        let mut expected = message.to_vec();
        (items.iter()).for_each(|item| expected[item.end..item.end.next_multiple_of(4)].fill(0));
        assert_eq!(put_back(&reduced, &taken).unwrap(), expected);
    }
}
