//! Which messages are hashed together, and when.
//!
//! Bytes may queue a little, so that more lanes are full once some message is due. A due message never waits for
//! another's bytes: it is hashed with whatever else has come.

use std::collections::VecDeque;
use std::task::Waker;
use std::time::{Duration, Instant};

use bytes::{Buf, Bytes};
use indexmap::IndexMap;

use crate::hashing::kernel::{INITIAL_STATE, LANES, State};

/// The most that one message may queue, and that all may, not counting each one's last piece. At half, they are due.
pub const MAX_BACKLOG_BYTES: usize = 8 << 20;
pub const MAX_TOTAL_BYTES: usize = 64 << 20;
/// What a round takes of each message. It lasts under a millisecond, and then others can join.
const ROUND_BYTES: usize = 128 << 10;
/// A message that has had no bytes for this long is not expected to fill a lane.
const ACTIVE_FOR: Duration = Duration::from_millis(200);

pub type Id = u64;

struct Message {
    state: State,
    /// Each is a whole number of blocks.
    pieces: VecDeque<Bytes>,
    backlog: usize,
    fed_at: Option<Instant>,
    is_ended: bool,
    is_in_round: bool,
    /// The number of its last round, by which messages take turns.
    last_round: u64,
    waker: Option<Waker>,
}

/// One message's share of a round.
pub struct Lane {
    id: Id,
    pub state: State,
    pub bytes: Bytes,
}

pub struct Schedule {
    min_lanes: usize,
    messages: IndexMap<Id, Message>,
    total_backlog: usize,
    last_id: Id,
    last_round: u64,
    running_rounds: usize,
}

impl Schedule {
    pub fn new(min_lanes: usize) -> Self {
        Self { min_lanes, messages: IndexMap::new(), total_backlog: 0, last_id: 0, last_round: 0, running_rounds: 0 }
    }

    pub fn open(&mut self) -> Id {
        self.last_id += 1;
        let message = Message {
            state: INITIAL_STATE,
            pieces: VecDeque::new(),
            backlog: 0,
            fed_at: None,
            is_ended: false,
            is_in_round: false,
            last_round: 0,
            waker: None,
        };
        self.messages.insert(self.last_id, message);
        self.last_id
    }

    pub fn close(&mut self, id: Id) {
        self.total_backlog -= self.messages.swap_remove(&id).map_or(0, |message| message.backlog);
    }

    pub fn push(&mut self, id: Id, blocks: Bytes, is_last: bool, now: Instant) {
        let message = &mut self.messages[&id];
        (message.fed_at, message.is_ended) = (Some(now), is_last);
        message.backlog += blocks.len();
        self.total_backlog += blocks.len();
        message.pieces.push_back(blocks);
    }

    /// Whether it may queue another piece. If not, it is due, and `waker` is woken once it may.
    pub fn has_room(&mut self, id: Id, waker: &Waker) -> bool {
        let message = &mut self.messages[&id];
        let has_room = message.has_room(self.total_backlog);
        message.waker = (!has_room).then(|| waker.clone());
        has_room
    }

    /// The state after an ended message's last block. If there is none yet, `waker` is woken once there is.
    pub fn final_state(&mut self, id: Id, waker: &Waker) -> Option<State> {
        let message = &mut self.messages[&id];
        message.waker = Some(waker.clone());
        (message.backlog == 0).then_some(message.state)
    }

    pub fn has_work(&self, now: Instant) -> bool {
        !self.choose(now).is_empty()
    }

    /// The messages of the next round, by their places in the table.
    fn choose(&self, now: Instant) -> Vec<usize> {
        let is_active = |message: &&Message| message.fed_at.is_some_and(|at| now - at < ACTIVE_FOR);
        let are_all_due = self.total_backlog >= MAX_TOTAL_BYTES / 2
            || self.messages.values().filter(is_active).count() < self.min_lanes;
        let queued = || self.messages.values().enumerate().filter(|(_, message)| message.backlog > 0);
        let count = queued().count();
        let width = if count < self.min_lanes { 1 } else { LANES };
        // A second thread would only take lanes from a round that has room for them in a moment.
        if self.running_rounds >= count.div_ceil(width) {
            return Vec::new();
        }
        let mut ready: Vec<_> = queued()
            .filter(|(_, message)| !message.is_in_round)
            .map(|(place, message)| (!(are_all_due || message.is_due()), message.last_round, place))
            .collect();
        ready.sort_unstable();
        let is_any_due = ready.first().is_some_and(|(can_wait, ..)| !can_wait);
        let taken = if is_any_due || ready.len() >= LANES { width } else { 0 };
        ready.into_iter().take(taken).map(|(.., place)| place).collect()
    }

    /// Lanes of equal length, to be hashed and given to `end_round`.
    pub fn begin_round(&mut self, now: Instant) -> Option<Vec<Lane>> {
        let chosen = self.choose(now);
        let len = chosen.iter().map(|&place| self.messages[place].pieces[0].len()).min()?.min(ROUND_BYTES);
        self.running_rounds += 1;
        self.last_round += 1;
        let lane = |place| {
            let (&id, message) = self.messages.get_index_mut(place)?;
            (message.is_in_round, message.last_round) = (true, self.last_round);
            Some(Lane { id, state: message.state, bytes: message.pieces[0].slice(..len) })
        };
        chosen.into_iter().map(lane).collect()
    }

    /// Gives the wakers of the messages that can go on.
    pub fn end_round(&mut self, lanes: &[Lane]) -> Vec<Waker> {
        self.running_rounds -= 1;
        for lane in lanes {
            let Some(message) = self.messages.get_mut(&lane.id) else { continue };
            (message.state, message.is_in_round) = (lane.state, false);
            message.backlog -= lane.bytes.len();
            self.total_backlog -= lane.bytes.len();
            message.pieces[0].advance(lane.bytes.len());
            message.pieces.pop_front_if(|piece| piece.is_empty());
        }
        let can_go_on = |message: &&mut Message| match message.is_ended {
            true => message.backlog == 0,
            false => message.has_room(self.total_backlog),
        };
        self.messages.values_mut().filter(can_go_on).filter_map(|message| message.waker.take()).collect()
    }
}

impl Message {
    fn has_room(&self, total_backlog: usize) -> bool {
        self.backlog == 0 || (self.backlog < MAX_BACKLOG_BYTES && total_backlog < MAX_TOTAL_BYTES)
    }

    fn is_due(&self) -> bool {
        self.is_ended || self.waker.is_some() || self.backlog >= MAX_BACKLOG_BYTES / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    static PIECE: [u8; ROUND_BYTES] = [0; ROUND_BYTES];

    /// Opens `count` messages with one piece each.
    fn feed(schedule: &mut Schedule, count: usize, now: Instant) -> Vec<Id> {
        let ids: Vec<_> = (0..count).map(|_| schedule.open()).collect();
        ids.iter().for_each(|&id| schedule.push(id, Bytes::from_static(&PIECE), false, now));
        ids
    }

    /// The number of lanes in each round, until nothing is due.
    fn run(schedule: &mut Schedule, now: Instant) -> Vec<usize> {
        let round = || schedule.begin_round(now).inspect(|lanes| drop(schedule.end_round(lanes)));
        std::iter::from_fn(round).map(|lanes| lanes.len()).collect()
    }

    #[test]
    fn bytes_queue_until_the_lanes_are_full_or_a_message_ends() {
        let (mut schedule, now) = (Schedule::new(3), Instant::now());
        feed(&mut schedule, LANES - 1, now);
        assert!(!schedule.has_work(now));
        feed(&mut schedule, 1, now);
        assert_eq!(run(&mut schedule, now), [LANES]);

        let ids = feed(&mut schedule, 5, now);
        schedule.push(ids[0], Bytes::from_static(&PIECE), true, now);
        assert_eq!(run(&mut schedule, now), [5, 1]);
        assert!(schedule.final_state(ids[0], Waker::noop()).is_some());
    }

    #[test]
    fn a_lone_message_among_stalled_ones_is_hashed_as_it_comes() {
        let (mut schedule, then) = (Schedule::new(3), Instant::now());
        feed(&mut schedule, 8, then);
        let now = then + ACTIVE_FOR;
        for expected in [9, 1] {
            let id = feed(&mut schedule, 1, now)[0];
            assert_eq!(run(&mut schedule, now), [expected]);
            schedule.close(id);
        }
    }

    #[test]
    fn a_second_thread_takes_only_what_the_first_has_no_lane_for() {
        for (first, later, expected) in [(2, 0, Some(1)), (LANES, LANES, Some(LANES)), (4, 4, None)] {
            let (mut schedule, then) = (Schedule::new(3), Instant::now());
            // By then every message is due.
            let now = then + ACTIVE_FOR;
            feed(&mut schedule, first, then);
            schedule.begin_round(now).unwrap();
            feed(&mut schedule, later, then);
            assert_eq!(schedule.begin_round(now).map(|lanes| lanes.len()), expected);
        }
    }

    #[test]
    fn backlogs_are_bounded_and_a_message_without_room_is_due() {
        for count in [3, 15, 200] {
            let (mut schedule, now) = (Schedule::new(3), Instant::now());
            let ids = feed(&mut schedule, count, now);
            for &id in &ids {
                while schedule.has_room(id, Waker::noop()) {
                    schedule.push(id, Bytes::from_static(&PIECE), false, now);
                }
                assert!(schedule.messages[&id].backlog <= MAX_BACKLOG_BYTES);
            }
            assert_eq!(schedule.total_backlog, MAX_TOTAL_BYTES.min(count * MAX_BACKLOG_BYTES));
            run(&mut schedule, now);
            assert!(schedule.messages.values().all(|message| message.waker.is_none()));
            assert!(ids.iter().all(|&id| schedule.has_room(id, Waker::noop())));
            ids.iter().for_each(|&id| schedule.close(id));
            assert_eq!(schedule.total_backlog, 0);
        }
    }
}
