//! Giving up the brokers of a partition, so that another node can take them over.

use std::sync::Arc;

use hashbrown::HashMap;
use weirmq_engine::{Busy, DisconnectReason, Output, Partition, Token};

use super::attached::read_and_disconnect;
use super::connection::{Attached, State};
use super::context::Context;
use super::handle::CompletionGuard;
use super::tokens::TaskId;

#[derive(Default)]
pub(super) struct Handover {
    /// Tasks to remove once they have no attached connection. Their guards keep the releasing thread waiting.
    releasing: HashMap<TaskId, CompletionGuard>,
}

impl Handover {
    /// Disconnects the clients of a partition whose lease is closing. Its tasks are removed once their last
    /// acknowledgements have left.
    pub fn release(&mut self, partition: &Arc<Partition>, guard: &CompletionGuard, cx: &mut Context) {
        let tasks = cx.scheduler.tasks_where(|task| Arc::ptr_eq(task.broker().partition(), partition));
        for &task in &tasks {
            debug_assert_eq!(cx.scheduler[task].attached_count() as usize, count_attached(task, cx));
            self.releasing.insert(task, guard.clone());
            cx.scheduler.wake(task);
        }
        // Otherwise nothing more may be acknowledged, and `abandon_ended` closes them once the lease has ended.
        if partition.lease.holds(cx.now()) {
            for token in connections_of(&tasks, cx) {
                read_and_disconnect(token, DisconnectReason::HandedOver, cx);
            }
        }
    }

    /// Removes an idle task if it has been released and has no connection left, or if its broker has been
    /// deleted and its shard is empty.
    #[inline]
    pub fn remove_if_done(&mut self, id: TaskId, cx: &mut Context) {
        let task = &cx.scheduler[id];
        if task.shard().is_finished() || (task.attached_count() == 0 && self.releasing.contains_key(&id)) {
            self.remove(id, cx);
        }
    }

    /// Drops every task whose lease has ended, with all that it has yet to read or send.
    #[cold]
    pub fn abandon_ended(&mut self, cx: &mut Context) {
        let tasks = cx.scheduler.tasks_where(|task| task.broker().partition().lease.has_ended());
        for token in connections_of(&tasks, cx) {
            let output = match cx.take_state(token) {
                State::Attached(Attached { task, id, .. }) => {
                    cx.scheduler[task].shard_mut().final_disconnect(id, DisconnectReason::LeaseLapsed).into()
                }
                State::Admitted(_, admitted) => {
                    admitted.client.request.capabilities.encode_refusal(&Busy::BrokerMoving.into()).into()
                }
                _ => Output::default(),
            };
            cx.close(token, output);
        }
        cx.scheduler.cancel_turns(&tasks);
        for task in tasks {
            self.remove(task, cx);
        }
    }

    fn remove(&mut self, task: TaskId, cx: &mut Context) {
        // The shard must be gone before the releasing thread goes on.
        cx.scheduler.remove(task, &mut cx.timers);
        self.releasing.remove(&task);
    }
}

/// `tasks` must be sorted.
fn connections_of(tasks: &[TaskId], cx: &Context) -> Vec<Token> {
    cx.connections.tokens_where(|state| state.task().is_some_and(|task| tasks.binary_search(&task).is_ok()))
}

fn count_attached(task: TaskId, cx: &Context) -> usize {
    cx.connections
        .tokens_where(|state| matches!(state, State::Attached(attached) if attached.task == task))
        .len()
}
