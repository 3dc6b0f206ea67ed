//! A connection as a `Sink` and a `Stream`, and as bytes.

use std::io::{ErrorKind as IoKind, IoSlice};
use std::task::{Context, Waker};

use futures_util::future::join;
use futures_util::{AsyncReadExt, AsyncWriteExt, SinkExt, StreamExt, stream};
use rivelet::{Connection, ErrorKind, Message, Reason};

use crate::child::Child;
use crate::executor::{Resolve, block_on};
use crate::fixture::{Link, assert_numbered, eventually, listen, numbered, pattern, recv};

crate::tests! {
    sink_and_stream_carry_messages_after_a_half_close,
    sink_without_credit_is_neither_ready_nor_flushed,
    sink_refuses_one_large_message_and_lives,
    stream_gives_a_failure_once_and_bytes_never_end_cleanly,
    bytes_cross_both_ways_through_a_small_window,
    bytes_are_the_payloads_of_messages,
    exiting_after_closing_a_stream_loses_nothing,
    pooled_buffer_is_sent_and_reused,
    listener_is_a_stream_until_shutdown,
}

fn sink_and_stream_carry_messages_after_a_half_close(link: Link) {
    let pair = link.pair_with(|builder| builder.window_messages(16));
    let [mut near, mut far] = [pair.near, pair.far].map(Connection::into_message_stream);
    let ask = async move {
        let mut all = stream::iter((0..300).map(numbered).map(Ok));
        near.send_all(&mut all).await.unwrap();
        near.close().await.unwrap();
        assert_eq!(
            near.send("late".into()).await.unwrap_err().kind(),
            ErrorKind::Closed
        );
        assert_numbered(&near.next().await.unwrap().unwrap(), 300);
        assert!(near.next().await.is_none());
    };
    let answer = async move {
        let mut count = 0;
        while let Some(message) = far.next().await {
            assert_numbered(&message.unwrap(), count);
            count += 1;
        }
        far.feed(numbered(count)).await.unwrap();
        far.close().await.unwrap();
    };
    block_on(join(ask, answer));
}

fn sink_without_credit_is_neither_ready_nor_flushed(link: Link) {
    let pair = link.pair_with(|builder| builder.window_messages(1));
    let mut sink = pair.near.into_message_stream();
    let cx = &mut Context::from_waker(Waker::noop());
    for number in 0..2 {
        assert!(sink.poll_ready_unpin(cx).is_ready());
        sink.start_send_unpin(numbered(number)).unwrap();
    }
    for _ in 0..100 {
        assert!(sink.poll_ready_unpin(cx).is_pending() && sink.poll_flush_unpin(cx).is_pending());
    }
    let early = sink.start_send_unpin(numbered(9));
    assert_eq!(early.unwrap_err().kind(), ErrorKind::WouldBlock);

    assert_numbered(&recv(&pair.far), 0);
    block_on(async move { sink.flush().await }).unwrap();
    assert_numbered(&recv(&pair.far), 1);
}

fn sink_refuses_one_large_message_and_lives(link: Link) {
    let pair = link.pair_with(|builder| builder.max_message(100));
    let mut sink = pair.near.into_message_stream();
    let refused = sink.start_send_unpin([0; 101].into());
    assert_eq!(refused.unwrap_err().kind(), ErrorKind::TooLarge);
    block_on(async move { sink.send(numbered(1)).await }).unwrap();
    assert_numbered(&recv(&pair.far), 1);
}

fn stream_gives_a_failure_once_and_bytes_never_end_cleanly(link: Link) {
    let pair = link.pair();
    let mut messages = pair.far.clone().into_message_stream();
    let mut bytes = pair.far.into_byte_stream();
    pair.near.abort(Reason::default());
    block_on(async move {
        assert_eq!(
            messages.next().await.unwrap().unwrap_err().kind(),
            ErrorKind::Aborted
        );
        assert!(messages.next().await.is_none());
        assert_eq!(
            messages.close().await.unwrap_err().kind(),
            ErrorKind::Aborted
        );
        let failures = [
            bytes.read(&mut [0]).await,
            bytes.read(&mut [0]).await,
            bytes.write(&[0]).await,
            bytes.close().await.map(|()| 0),
        ];
        assert_eq!(
            failures.map(|failure| failure.unwrap_err().kind()),
            [IoKind::ConnectionAborted; 4]
        );
    });
}

fn bytes_cross_both_ways_through_a_small_window(link: Link) {
    let pair = link.pair_with(|builder| builder.max_message(20_000).window_bytes(30_000));
    let [mut writer, mut reader] = [pair.near.clone(), pair.near].map(Connection::into_byte_stream);
    let (from, mut to) = pair.far.into_byte_stream().split();
    let write = async move {
        writer.write_all(&pattern(1, 300_000)).await?;
        writer.close().await
    };
    let echo = async move {
        futures_util::io::copy(from, &mut to).await?;
        to.close().await
    };
    block_on(async move {
        let mut echoed = Vec::new();
        let read = reader.read_to_end(&mut echoed);
        futures_util::future::try_join3(write, echo, read)
            .await
            .unwrap();
        assert!(echoed == pattern(1, 300_000));
    });
}

fn bytes_are_the_payloads_of_messages(link: Link) {
    let pair = link.pair_with(|builder| builder.max_message(5));
    for message in ["ab".into(), "".into(), Message::new("head", "c")] {
        pair.far.send(message).resolve().unwrap();
    }
    pair.far.finish().resolve().unwrap();
    let mut bytes = pair.near.into_byte_stream();
    block_on(async move {
        assert_eq!(bytes.read(&mut []).await.unwrap(), 0);
        let mut text = String::new();
        bytes.read_to_string(&mut text).await.unwrap();
        assert_eq!(text, "abc");
        let slices = [&b"123"[..], b"", b"456", b"7"].map(IoSlice::new);
        assert_eq!(bytes.write(&[]).await.unwrap(), 0);
        assert_eq!(bytes.write_vectored(&slices).await.unwrap(), 5);
    });
    assert_eq!(recv(&pair.far).payload(), b"12345");
}

pub(crate) const LAST_WORDS: usize = 500_000;

fn exiting_after_closing_a_stream_loses_nothing(link: Link) {
    let listener = listen(&link.endpoint());
    for role in ["close-sink-and-exit", "close-bytes-and-exit"] {
        let (mut child, far) = Child::client(link, role, &listener);
        assert!(child.succeeds());
        block_on(async move {
            let mut all = Vec::new();
            far.into_byte_stream().read_to_end(&mut all).await.unwrap();
            assert!(all == pattern(1, LAST_WORDS));
        });
    }
}

fn pooled_buffer_is_sent_and_reused(link: Link) {
    let pair = link.pair();
    let mut first = None;
    for (seed, len) in [(1, 100_000), (2, 70_000), (3, 10)] {
        // The link lets go of a block a moment after the peer has its bytes.
        let mut taken = Vec::new();
        eventually(|| {
            let address = taken.push_mut(pair.near.buffer(100_000)).as_ptr();
            *first.get_or_insert(address) == address
        });
        let mut buffer = taken.pop().unwrap();
        buffer.extend_from_slice(&pattern(seed, len));
        let message = Message::from(buffer);
        assert_eq!(Some(message.payload().as_ptr()), first);
        pair.near.send(message).resolve().unwrap();
        assert!(recv(&pair.far).payload() == pattern(seed, len));
    }
}

fn listener_is_a_stream_until_shutdown(link: Link) {
    let (client, server) = (link.endpoint(), link.endpoint());
    let mut incoming = listen(&server).into_stream();
    block_on(async move {
        for _ in 0..2 {
            let near = client.connect(incoming.listener().address()).await.unwrap();
            assert_eq!(
                incoming.next().await.unwrap().unwrap().peer_addr(),
                near.local_addr()
            );
        }
        let (end, _) = join(incoming.next(), async {
            server.shutdown(Default::default()).await
        })
        .await;
        assert!(end.is_none());
    });
}
