//! The endpoint's receive budget, and allocations that the system refuses.

use rivelet::{Buffer, Connection, Endpoint, ErrorKind, LeaseToken, Message};

use crate::executor::Resolve;
use crate::fixture::{
    Link, MOMENT, assert_alive, begun, connect, eventually, listen, pattern, recv,
};

crate::tests! {
    unread_messages_stay_within_the_budget_and_come_in_any_order,
    small_messages_flow_while_the_budget_is_spent,
    unused_quota_goes_to_another_sender,
    recv_that_was_given_up_keeps_no_other_from_its_message,
    polling_and_an_inbox_get_messages_through_a_spent_budget,
    closing_or_dropping_does_not_wait_for_room_that_will_never_come,
    message_that_cannot_be_allocated_fails_only_its_connection,
    pull_that_cannot_be_allocated_fails_only_its_call,
    budget_without_room_for_a_message_is_refused,
}

const LARGEST: usize = 256 << 10;

/// A server with a budget of `messages` largest ones, and both ends of its connections.
fn crowd(link: Link, messages: usize, clients: usize) -> (Endpoint, Vec<(Connection, Connection)>) {
    let server = link.builder().max_message(LARGEST);
    let server = server.receive_budget(messages * LARGEST).build().unwrap();
    let (client, listener) = (link.endpoint(), listen(&server));
    let ends = (0..clients).map(|_| connect(&client, &listener)).collect();
    (server, ends)
}

/// Each client sends a largest message. When this returns, the server knows of them all.
fn send_largest(ends: &[(Connection, Connection)]) {
    for (seed, (near, _)) in (0..).zip(ends) {
        near.send(pattern(seed, LARGEST)).resolve().unwrap();
        near.ping().resolve().unwrap();
    }
}

#[track_caller]
fn assert_largest(message: &Message, seed: usize) {
    assert!(message.payload() == pattern(seed as u64, LARGEST));
}

fn unread_messages_stay_within_the_budget_and_come_in_any_order(link: Link) {
    let (server, ends) = crowd(link, 4, 8);
    send_largest(&ends);
    // One message's room is the reserve, and each counts for a little more than its size.
    for (near, _) in &ends[..2] {
        near.flush().resolve().unwrap();
    }
    assert!(ends[3].0.flush().wait_timeout(MOMENT).is_none());
    for (at, (_, far)) in ends.iter().enumerate().rev() {
        assert!(server.stats().receive_budget_bytes <= 4 * LARGEST);
        assert_largest(&recv(far), at);
    }
    for (near, _) in &ends {
        near.close().resolve().unwrap();
    }
    eventually(|| server.stats().receive_budget_bytes == 0);
}

fn small_messages_flow_while_the_budget_is_spent(link: Link) {
    let (_server, ends) = crowd(link, 2, 4);
    send_largest(&ends[1..]);
    let (near, far) = &ends[0];
    (0..2000u64).for_each(|number| near.send(number.to_le_bytes()).resolve().unwrap());
    (0..2000u64).for_each(|number| assert_eq!(recv(far).payload(), number.to_le_bytes()));
    assert_alive(&ends[3].1, &ends[3].0);
}

fn unused_quota_goes_to_another_sender(link: Link) {
    let (_server, ends) = crowd(link, 3, 6);
    for (near, far) in &ends {
        near.send(pattern(0, LARGEST)).resolve().unwrap();
        near.flush().resolve().unwrap();
        assert_largest(&recv(far), 0);
    }
}

fn recv_that_was_given_up_keeps_no_other_from_its_message(link: Link) {
    let (server, ends) = crowd(link, 1, 4);
    let forgotten = begun(ends[0].1.recv());
    send_largest(&ends);
    assert_eq!(
        ends[1].1.try_recv().unwrap_err().kind(),
        ErrorKind::WouldBlock
    );
    eventually(|| server.stats().receive_budget_bytes > 0);
    drop(begun(ends[2].1.recv()));
    assert_largest(&recv(&ends[3].1), 3);
    assert_largest(&recv(&ends[2].1), 2);
    assert_largest(&recv(&ends[1].1), 1);
    assert_largest(&forgotten.resolve().unwrap().unwrap(), 0);
    assert_alive(&ends[1].0, &ends[1].1);
}

fn polling_and_an_inbox_get_messages_through_a_spent_budget(link: Link) {
    let (server, ends) = crowd(link, 1, 5);
    let inbox = server.inbox();
    ends[1..].iter().for_each(|end| inbox.add(&end.1).unwrap());
    send_largest(&ends);
    eventually(|| ends[0].1.try_recv().is_ok());
    for _ in 1..ends.len() {
        let (from, message) = inbox.recv().resolve().unwrap();
        let at = ends.iter().position(|end| end.1 == from).unwrap();
        assert_largest(&message.unwrap().unwrap(), at);
    }
}

fn closing_or_dropping_does_not_wait_for_room_that_will_never_come(link: Link) {
    let (_server, mut ends) = crowd(link, 1, 2);
    send_largest(&ends);
    let (near, far) = ends.remove(0);
    far.close().resolve().unwrap();
    assert_largest(&recv(&far), 0);
    near.close().resolve().unwrap();

    let (near, far) = ends.remove(0);
    drop(far);
    near.close().resolve().unwrap();
}

/// More than any address space has.
const UNTHINKABLE: u64 = 1 << 48;

fn message_that_cannot_be_allocated_fails_only_its_connection(link: Link) {
    let pair = link.pair_with(|builder| builder.max_message(usize::MAX));
    let (near, far) = connect(&pair.client, &pair.listener);
    let part = Buffer::from(vec![0; 1 << 30]);
    let parts = std::iter::repeat_n(part, (UNTHINKABLE >> 30) as usize);
    let huge = parts.fold(Message::default(), Message::with_part);
    near.send(huge).resolve().unwrap();
    let error = far.recv().resolve().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    let told = near.closed().resolve().unwrap_err().to_string();
    assert!(told.contains("out of memory"), "{told}");
    assert_alive(&pair.near, &pair.far);
    eventually(|| pair.server.stats().receive_budget_bytes == 0);
}

fn pull_that_cannot_be_allocated_fails_only_its_call(link: Link) {
    let pair = link.pair_with(|builder| builder.max_pull(usize::MAX));
    let lease = pair.far.lend(vec![7u8; 100]).unwrap();
    let lie = LeaseToken::new(pair.server.id(), lease.token().id(), UNTHINKABLE);
    let error = pair.client.pull(&lie).resolve().unwrap_err();
    assert_eq!(error.kind(), ErrorKind::OutOfMemory, "{error}");
    assert_eq!(pair.client.pull(lease.token()).resolve().unwrap(), [7; 100]);
}

fn budget_without_room_for_a_message_is_refused(link: Link) {
    let error = link.builder().receive_budget(1 << 20).build().unwrap_err();
    assert_eq!(
        error.to_string(),
        "a receive_budget of 1048576 bytes has no room for a max_message of 67108864; raise the one or lower the other"
    );
}
