//! Each kind of message at every size. The lab runs these too.

use rivelet_ucx::{Body, Outgoing};

use crate::support::{EXACT, Finish, ID, Pair, SIZES, THRESHOLD, pattern};

pub(crate) fn tagged(pair: &Pair) {
    for len in SIZES {
        let expected = pair.far.recv_tagged(1, EXACT, vec![0; len + 3]);
        let sends = [2, 1].map(|tag| pair.to_far.send_tagged(tag, pattern(len)));
        assert_eq!(pair.far.probe_tagged(2, EXACT).done(), (2, len));
        let unexpected = pair.far.recv_tagged(2, EXACT, vec![0; len]);
        for (tag, receive) in [(1, expected), (2, unexpected)] {
            let received = receive.done();
            assert_eq!((received.tag(), received.size()), (Some(tag), len));
            assert!(received.into_bytes() == pattern(len));
        }
        sends.into_iter().for_each(Finish::done);
    }
}

pub(crate) fn streams(pair: &Pair) {
    for len in SIZES {
        let send = pair.to_far.send_stream(pattern(len));
        let received = pair.to_near.recv_stream_all(vec![0; len]).done();
        assert_eq!((received.tag(), received.size()), (None, len));
        assert!(received.into_bytes() == pattern(len));
        send.done();
    }
}

pub(crate) fn active_messages(pair: &Pair) {
    for len in SIZES {
        let send = pair
            .to_far
            .send_message(Outgoing::new(ID, [], pattern(len)));
        let message = pair.far.recv_message().done();
        assert_eq!(message.id(), ID);
        let (was_rendezvous, data) = match message.into_body() {
            Body::Eager(data) => (false, data.to_vec()),
            Body::Rendezvous(claim) => (true, claim.recv(vec![0; len + 3]).done().into_bytes()),
        };
        assert_eq!(was_rendezvous, len > THRESHOLD, "{len}");
        assert!(data == pattern(len));
        send.done();
    }
}
