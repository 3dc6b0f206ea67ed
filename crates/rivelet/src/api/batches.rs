//! Many small messages for one visit to the endpoint's lock, which is half of a message's cost.

use super::connection::Connection;
use crate::proto::error::Error;
use crate::proto::message::Message;

impl Connection {
    /// [Feeds](Self::feed) as many of `messages` as the peer has credit for, from the first on, and
    /// returns how many. It never waits: after a short count, `feed` the next one.
    ///
    /// # Errors
    ///
    /// That of [`Self::send`] for the first message. A later one that would fail only ends the count.
    pub fn try_feed_many(&self, messages: &[Message]) -> Result<usize, Error> {
        let fed = self.0.driver.try_now(
            |engine| Some(engine.writable(self.0.key)),
            |engine| Some(engine.feed_many(self.0.key, messages)),
        )?;
        fed.unwrap_or(Ok(0))
    }

    /// Appends to `into` up to `limit` of the messages that have already arrived, and returns how many.
    ///
    /// It neither waits nor polls the link, and tells of no end or failure. So call it after each
    /// [`Self::recv`], which does.
    pub fn try_recv_many(&self, into: &mut Vec<Message>, limit: usize) -> usize {
        let before = into.len();
        (self.0.driver).tidy(|engine| {
            engine.with_session(self.0.key, |session| session.take_many(into, limit))
        });
        into.len() - before
    }
}
