//! The receive budget, with clients that follow the protocol.

use rivelet_oncrpc::{Builder, Requester, Responder};

use super::{MOMENT, Place, answer, assert_alive, assert_echoed, echo, next, pattern};

/// Two large calls fit, and a medium one beside them does not.
fn tight(set: Builder) -> Builder {
    set.max_message(50_000).receive_budget(100_000)
}
const LARGE: usize = 45_000;
const MEDIUM: usize = 20_000;

fn clients<const N: usize>(place: &Place, responder: &Responder) -> [Requester; N] {
    [(); N].map(|()| {
        let client = place.connect(responder);
        assert_alive(&client, responder);
        client
    })
}

#[track_caller]
fn assert_no_call(responder: &Responder) {
    assert!(responder.next_call().wait_timeout(MOMENT).is_none());
}

pub(crate) fn all_connections_share_one_budget_and_small_calls_pass(place: &Place) {
    let responder = place.listen(tight);
    let [bystander, crowd @ ..] = clients::<6>(place, &responder);
    let data = pattern(1, LARGE);
    let mut responses = Vec::new();
    for client in &crowd {
        responses.extend([(); 4].map(|()| client.call(echo(client, &data))));
    }
    let held = [next(&responder), next(&responder)];
    assert_no_call(&responder);
    assert_alive(&bystander, &responder);

    held.into_iter().for_each(answer);
    for _ in 2..responses.len() {
        answer(next(&responder));
    }
    for response in responses {
        assert_echoed(response.wait(), &data);
    }
}

pub(crate) fn budget_is_granted_in_order_and_nobody_overtakes(place: &Place) {
    let responder = place.listen(|set| tight(set).receive_budget(50_000));
    // They ask in another order than that in which they connected.
    let [third, second, first, holder] = clients(place, &responder);
    let mut responses = vec![holder.call(echo(&holder, &pattern(0, MEDIUM)))];
    let held = next(&responder);
    // The medium call would fit at once.
    let waiters = [(&first, LARGE), (&second, MEDIUM), (&third, LARGE + 4)];
    for (client, len) in waiters {
        responses.push(client.call(echo(client, &pattern(0, len))));
        assert_alive(&holder, &responder);
        assert_no_call(&responder);
    }
    answer(held);
    for (_, len) in waiters {
        let call = next(&responder);
        assert_eq!(call.bytes().len(), len + 48);
        answer(call);
    }
    for response in responses {
        response.wait().unwrap();
    }
}

pub(crate) fn budget_comes_back_however_a_call_ends(place: &Place) {
    let responder = place.listen(tight);
    let data = pattern(1, LARGE);
    for _ in 0..3 {
        let [client] = clients(place, &responder);
        let _discarded = client.call(echo(&client, &data));
        next(&responder).discard();
        let responses = [(); 4].map(|()| client.call(echo(&client, &data)));
        // One outlives its connection, and the others are at any stage of arriving.
        let (outliving, last) = (next(&responder), next(&responder));
        last.disconnect();
        for response in responses {
            response.wait().unwrap_err();
        }
        drop(outliving);
    }
    let [client] = clients(place, &responder);
    let responses = [(); 2].map(|()| client.call(echo(&client, &data)));
    [next(&responder), next(&responder)]
        .into_iter()
        .for_each(answer);
    for response in responses {
        assert_echoed(response.wait(), &data);
    }
}
