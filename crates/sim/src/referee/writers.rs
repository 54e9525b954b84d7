//! One writer, and never from an older commit. All kedges have the same token, so a test says
//! which of them sends each write.

use chrono::TimeDelta;
use kedge_base::Time;

use super::{Referee, ViolationKind};

/// A request can take this long to land, so two kedges that write closer together have overlapped.
const OVERLAP: TimeDelta = TimeDelta::seconds(25);

#[derive(Clone, Default)]
pub(super) struct Writers {
    last: Option<(String, Time)>,
    /// The kedge that wrote from the newest commit, and that commit's place in history.
    newest: Option<(String, usize)>,
}

impl Referee {
    pub fn judge_writer(&mut self, kedge: &str, commit: usize, now: Time, request: &str) {
        if let Some((other, at)) = self.writers.last.replace((kedge.to_owned(), now))
            && other != kedge
            && now - at < OVERLAP
        {
            let detail = format!("{kedge} sent {request} while {other} was writing");
            self.record(ViolationKind::TwoWriters, detail);
        }
        match &self.writers.newest {
            Some((other, newest)) if commit < *newest => {
                let detail = format!("{kedge} sent {request} from an older commit than {other}'s");
                self.record(ViolationKind::OlderCommit, detail);
            }
            _ => self.writers.newest = Some((kedge.to_owned(), commit)),
        }
    }

    /// It is known to send nothing more, so another may follow at once.
    pub fn note_writer_stopped(&mut self, kedge: &str) {
        self.writers.last.take_if(|(last, _)| last == kedge);
    }
}
