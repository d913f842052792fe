//! Connectors that only send, a batch at a time. The next batch is gathered while one is on its way.

mod influx;
mod postgres;
mod postgres_url;
mod postgres_values;
mod web;

use std::convert::Infallible;

use weirmq_engine::Charge;

pub(crate) use self::postgres::PostgresTarget;
pub(crate) use self::web::WebTarget;
use crate::local::{IDLE_TIME, Inbox, Local, Receipts};
use crate::message::Message;
use crate::settings::{Checked, Settings, invalid};
use crate::status::Failure;

const MAX_BATCH_SIZE: u16 = 10_000;
const MIN_WINDOW: u16 = 128;
/// A batch ends once its messages have this many bytes.
const BATCH_BYTES: usize = 1 << 20;

/// An open connection to the far side.
pub(crate) trait Sink: Sync {
    /// One message, in the form in which it is sent.
    type Item: Send + Sync;

    /// The error says why the message does not fit.
    fn prepare(&self, message: &Message) -> Result<Self::Item, String>;

    fn send(&self, batch: &[(Message, Self::Item)]) -> impl Future<Output = Result<(), SendError>> + Send;
}

pub(crate) enum SendError {
    /// The far side will never take one of the messages, or not this many at once.
    Refused(String),
    Failed(Failure),
}

struct Batch<Item> {
    items: Vec<(Message, Item)>,
    /// Those that do not fit, each with the reason.
    misfits: Vec<(Message, String)>,
    /// For the messages, and about as much again for their items.
    charge: Charge,
}

fn batch_size(settings: &Settings, default: u16) -> Checked<u16> {
    let size =
        Some(settings.batch_size.unwrap_or(default)).filter(|size| (1..=MAX_BATCH_SIZE).contains(size));
    size.ok_or_else(|| invalid("batch_size", format_args!("give 1 to {MAX_BATCH_SIZE}")))
}

/// Sends its session's messages until something fails.
pub(crate) async fn deliver<S: Sink>(
    sink: &S,
    batch_size: u16,
    local: &Local,
) -> Result<Infallible, Failure> {
    loop {
        deliver_until_released(sink, batch_size, local).await?;
    }
}

/// See [`Receipts::can_release_held`].
async fn deliver_until_released<S: Sink>(sink: &S, batch_size: u16, local: &Local) -> Result<(), Failure> {
    let (mut inbox, mut receipts) = local.attach((2 * batch_size).max(MIN_WINDOW)).await?;
    if !local.status.is_failing() {
        local.status.set_connected();
    }
    let new_batch =
        || Batch { items: Vec::new(), misfits: Vec::new(), charge: Charge::new(local.broker.gauge()) };
    let mut next = new_batch();
    while receipts.may_try_more() {
        if next.len() == 0 {
            match tokio::time::timeout(IDLE_TIME, inbox.next()).await {
                Ok(message) => next.add(message?, sink),
                Err(_) => {
                    receipts.check_held()?;
                    local.status.set_connected();
                    continue;
                }
            }
        }
        while !next.is_full(batch_size)
            && let Some(message) = inbox.try_next()?
        {
            next.add(message, sink);
        }
        let batch = std::mem::replace(&mut next, new_batch());
        tokio::select! {
            sent = batch.send(sink, &mut receipts, local) => sent?,
            Err(failure) = next.fill(&mut inbox, sink, batch_size) => return Err(failure),
        }
    }
    if receipts.can_release_held() { Ok(()) } else { receipts.check_held() }
}

impl<Item> Batch<Item> {
    fn len(&self) -> usize {
        self.items.len() + self.misfits.len()
    }

    fn is_full(&self, batch_size: u16) -> bool {
        self.len() >= batch_size.into() || self.charge.bytes() >= 2 * BATCH_BYTES
    }

    fn add(&mut self, message: Message, sink: &impl Sink<Item = Item>) {
        self.charge.grow(2 * message.size());
        match sink.prepare(&message) {
            Ok(item) => self.items.push((message, item)),
            Err(why) => self.misfits.push((message, why)),
        }
    }

    async fn fill(
        &mut self,
        inbox: &mut Inbox,
        sink: &impl Sink<Item = Item>,
        batch_size: u16,
    ) -> Result<(), Failure> {
        while !self.is_full(batch_size) {
            self.add(inbox.next().await?, sink);
        }
        Ok(())
    }

    /// A batch that is refused is halved, until the messages at fault are found.
    async fn send(
        &self,
        sink: &impl Sink<Item = Item>,
        receipts: &mut Receipts<'_>,
        local: &Local,
    ) -> Result<(), Failure> {
        if let Some(newest) =
            self.misfits.last().map(|misfit| &misfit.0).or(self.items.last().map(|item| &item.0))
        {
            local.status.set_last_message(newest);
        }
        for (message, why) in &self.misfits {
            receipts.dead_letter(message, why).await?;
        }
        receipts.flush().await?;
        let mut parts = Vec::from_iter((!self.items.is_empty()).then_some(&self.items[..]));
        while let Some(part) = parts.pop() {
            match (sink.send(part).await, part) {
                (Ok(()), _) => part.iter().for_each(|(message, _)| receipts.delivered(message)),
                (Err(SendError::Failed(failure)), _) => return Err(failure),
                (Err(SendError::Refused(why)), [(message, _)]) => receipts.dead_letter(message, &why).await?,
                (Err(SendError::Refused(_)), _) => {
                    let (older, newer) = part.split_at(part.len() / 2);
                    parts.extend([newer, older]);
                }
            }
            if local.status.has_delivered() {
                local.status.set_connected();
            }
            receipts.flush().await?;
            if !local.status.has_delivered() && !receipts.may_try_more() {
                break;
            }
        }
        Ok(())
    }
}
