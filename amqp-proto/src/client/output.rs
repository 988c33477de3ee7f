//! What is written, and in which order: negotiation, settlements and credit, requests, messages.

use std::mem;
use std::time::Instant;

use super::Connection;
use super::connection::Phase;
use crate::frame::MAX_FRAME_SIZE;

/// How many bytes of transfers one write takes, and so the most that anything else waits behind.
const TRANSFER_BUDGET: usize = 2 * MAX_FRAME_SIZE;

impl Connection {
    /// Whether [`poll_transmit`](Self::poll_transmit) has work to do.
    pub fn has_output(&self) -> bool {
        let links_have_work = !self.changed.is_empty() || !self.transferring.is_empty();
        !self.frames.is_empty() || self.phase == Phase::Open && links_have_work
    }

    /// Appends whatever has piled up. The time for its answers starts now.
    pub fn poll_transmit(&mut self, out: &mut Vec<u8>, now: Instant) {
        let start = out.len();
        if self.phase == Phase::Open {
            self.write_changes(now);
        }
        out.append(&mut self.frames);
        self.frames.shrink_to(MAX_FRAME_SIZE);
        if self.phase == Phase::Open {
            self.write_transfers(out, now);
        }
        if out.len() > start {
            (self.last_output, self.is_writing) = (now, true);
        }
    }

    /// The socket has taken all that [`poll_transmit`](Self::poll_transmit) gave.
    pub fn handle_sent(&mut self) {
        self.is_writing = false;
    }

    pub(super) fn write_changes(&mut self, now: Instant) {
        for id in self.changed.drain(..) {
            let Some(link) = self.links.get_mut(&id) else { continue };
            link.is_changed = false;
            let session = self.sessions.by_channel.get(&link.session.channel);
            let Some(session) = session.filter(|_| link.is_attached()) else { continue };
            link.write(&session.window, now, &mut self.frames, &mut self.events);
            let check = link.first_check(self.timeouts.answer, now);
            if link.timer.is_none_or(|timer| check < timer) {
                link.set_timer(Some(check), &mut self.timers);
            }
            let Some(sender) = &mut link.sender else { continue };
            sender.note_blockage(&session.window, now);
            if sender.can_transfer(&session.window)
                && !mem::replace(&mut link.is_transferring, true)
            {
                match link.is_urgent {
                    true => self.transferring.push_front(id),
                    false => self.transferring.push_back(id),
                }
            }
        }
    }

    /// Links take turns, so a large message or a long queue holds up no other link.
    fn write_transfers(&mut self, out: &mut Vec<u8>, now: Instant) {
        let budget_ends = out.len() + TRANSFER_BUDGET;
        while out.len() < budget_ends
            && let Some(id) = self.transferring.pop_front()
        {
            let Some(link) = self.links.get_mut(&id).filter(|link| link.is_attached()) else {
                continue;
            };
            let session = self.sessions.by_channel.get_mut(&link.session.channel);
            let (Some(sender), Some(session)) = (&mut link.sender, session) else { continue };
            let turn_ends = budget_ends.min(out.len() + MAX_FRAME_SIZE / 2);
            while out.len() < turn_ends && sender.can_transfer(&session.window) {
                sender.write_transfer(&mut session.window, now, out);
            }
            sender.note_blockage(&session.window, now);
            link.is_transferring = sender.can_transfer(&session.window);
            if link.is_transferring {
                self.transferring.push_back(id);
            } else if let Some(flow) = sender.due_flow() {
                session.window.write_flow(Some(flow), out);
            }
            if link.timer.is_none() {
                link.set_timer(Some(now + self.timeouts.answer), &mut self.timers);
            }
        }
    }
}
