//! velo's protocol between two of our own. `cargo xtask interop` tries the real thing.

use rivelet_blob::velo::AM_ID_BASE;
use rivelet_ucx::velo::Incarnation;
use rivelet_ucx::velo::{Blob, BlobError, Kind, Peer, Transport, Version};
use rivelet_ucx::{
    AsyncWorker, Context, EndpointOptions, Error, Outgoing, Protocol, WorkerAddress,
};

use crate::support::{Finish, LONG, pattern, shared_memory, tcp};

fn each() -> impl Iterator<Item = (Context, Version)> {
    let versions = |context: Context| {
        Version::ALL
            .iter()
            .map(move |&version| (context.clone(), version))
    };
    [shared_memory(), tcp()].into_iter().flat_map(versions)
}

fn start(context: &Context, version: Version) -> Transport {
    Transport::builder()
        .version(version)
        .build(context)
        .unwrap()
}

fn register(transport: &Transport, blob: &Blob) -> Result<Peer, Error> {
    // SAFETY: every blob in these tests has the address of a worker of this process.
    unsafe { transport.register(blob) }
}

#[test]
fn frames_of_each_kind_arrive_from_a_peer_that_was_never_registered() {
    for (context, version) in each() {
        let [near, far] = [(); 2].map(|()| start(&context, version));
        let blob = Blob::from_worker_address(&far.blob().to_worker_address(), &[version]).unwrap();
        let peer = register(&near, &blob).unwrap();
        peer.ping().done();
        for (&kind, len) in Kind::ALL[..5].iter().zip([LONG, 0, 1, 20_000, 100]) {
            peer.send(kind, b"head", pattern(len)).done();
            let frame = far.recv().done();
            assert_eq!((frame.kind(), frame.header()), (kind, &b"head"[..]));
            assert_eq!(
                frame.sender(),
                (version == Version::V2).then(|| near.blob().incarnation())
            );
            assert!(frame.into_payload() == pattern(len));
        }
        drop((near.recv().pending(), far.recv().pending()));
    }
}

#[test]
fn pair_uses_the_smaller_eager_limit() {
    let context = shared_memory();
    let builder = Transport::builder().version(Version::V2);
    let [small, large] =
        [100, 5000].map(|limit| builder.clone().eager_max(limit).build(&context).unwrap());
    // The two are the ends of one connection, so dropping either can fail the other.
    let peers = [(&small, &large), (&large, &small)]
        .map(|(from, to)| (register(from, to.blob()).unwrap(), to));
    for (peer, to) in &peers {
        assert_eq!(
            peer.send(Kind::Event, &[0; 40], pattern(61))
                .error()
                .to_string(),
            "101 bytes are over the pair's eager limit of 100"
        );
        peer.send(Kind::Event, &[0; 40], pattern(60)).done();
        assert_eq!(to.recv().done().payload(), pattern(60));
    }
    let error = builder.eager_max(u32::MAX).build(&context).unwrap_err();
    assert_eq!(error, Error::Blob(BlobError::EagerMax(u32::MAX)));
}

#[test]
fn draining_side_turns_away_only_messages() {
    for (context, version) in each() {
        let [near, far] = [(); 2].map(|()| start(&context, version));
        let peer = register(&near, far.blob()).unwrap();
        far.drain();
        peer.send(Kind::Message, b"call 7", pattern(LONG)).done();
        let reply = near.recv().done();
        assert_eq!(
            (reply.kind(), reply.header(), reply.payload()),
            (Kind::ShuttingDown, &b"call 7"[..], &b""[..])
        );
        peer.send(Kind::Response, b"", "late").done();
        assert_eq!(far.recv().done().payload(), b"late");
        peer.ping().done();
    }
}

#[test]
fn replaced_incarnation_is_refused() {
    for (context, version) in each() {
        let [near, first, second] = [(); 3].map(|()| start(&context, version));
        let mut peer = register(&near, first.blob()).unwrap();
        // SAFETY: the blobs are those of live workers of this process.
        let mut update = |blob| unsafe { near.update(&mut peer, blob) };
        let dead = Error::DeadIncarnation(first.blob().incarnation());
        assert_eq!(
            [first.blob(), second.blob(), first.blob()].map(&mut update),
            [Ok(()), Ok(()), Err(dead.clone())]
        );
        assert_eq!(register(&near, first.blob()).unwrap_err(), dead);
        peer.send(Kind::Message, b"", "news").done();
        assert_eq!(second.recv().done().payload(), b"news");
    }
}

#[test]
fn ping_fails_when_another_incarnation_answers_or_the_peer_has_gone() {
    let context = tcp();
    let [near, far] = [(); 2].map(|()| start(&context, Version::V2));
    let earlier = Blob::new(Incarnation::new(5), far.blob().worker_addr().to_vec()).unwrap();
    let error = register(&near, &earlier).unwrap_err();
    assert!(
        matches!(error, Error::Blob(BlobError::Version { found: 1, .. })),
        "{error}"
    );
    let peer = register(&near, &earlier.with_version(Version::V2)).unwrap();
    assert_eq!(
        peer.ping().error(),
        Error::DeadIncarnation(Incarnation::new(5))
    );
    drop(far);
    crate::support::until(|| peer.ping().error().status().is_some());
}

#[test]
fn frames_that_break_the_protocol_are_dropped() {
    let context = shared_memory();
    let far = Transport::builder()
        .version(Version::V2)
        .eager_max(100)
        .build(&context)
        .unwrap();
    let ids = AM_ID_BASE..=Kind::Pong.am_id();
    let near = AsyncWorker::builder()
        .message_ids(ids.clone())
        .build(&context)
        .unwrap();
    // SAFETY: it is the address of a live velo worker of this process.
    let address = unsafe { WorkerAddress::from_raw(far.blob().worker_addr().to_vec(), ids) };
    let endpoint = near.connect(&address, EndpointOptions::new()).unwrap();
    let frame = |kind: Kind, header: &[u8], len| {
        Outgoing::new(kind.am_id(), header, pattern(len)).wants_reply(true)
    };
    for frame in [
        frame(Kind::Message, b"short", 0),
        frame(Kind::Message, &[1; 8], 101),
        frame(Kind::Message, &[1; 8], 10).protocol(Protocol::Rendezvous),
        frame(Kind::Ping, &[1; 15], 0),
        frame(Kind::Ping, &[1; 16], 0).wants_reply(false),
        frame(Kind::Pong, &[1; 15], 0),
        frame(Kind::Pong, &[1; 16], 0),
        frame(Kind::Ping, b"incarnat12345678", 0),
        frame(Kind::Ack, b"\x09\0\0\0\0\0\0\0good", 0),
    ] {
        endpoint.send_message(frame).done();
    }
    let frame = far.recv().done();
    assert_eq!(
        (frame.sender(), frame.header()),
        (Some(Incarnation::new(9)), &b"good"[..])
    );
    let pong = near.recv_message().done();
    assert_eq!(pong.id(), 0x564b);
    assert_eq!(
        pong.header(),
        [
            &far.blob().incarnation().get().to_le_bytes(),
            &b"12345678"[..]
        ]
        .concat()
    );
}
