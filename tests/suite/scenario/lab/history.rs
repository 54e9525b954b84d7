//! What has happened in a lab, as its journal tells it.

use kedge::report::text;
use kedge_io::journal::Journal;
use kedge_model::{Action, Event, EventKind, FindingKind};

use super::Lab;

impl Lab {
    /// The oldest first.
    pub fn events(&self) -> Vec<Event> {
        self.journal
            .events()
            .collect::<Vec<_>>()
            .into_iter()
            .rev()
            .collect()
    }

    pub fn remark(&mut self, text: String) {
        self.remarks.push((self.clock.now(), format!("## {text}")));
    }

    pub fn transcript(&self) -> String {
        let mut lines = self.remarks.clone();
        lines.extend(
            self.events()
                .iter()
                .map(|event| (event.time, text::event(event))),
        );
        lines.sort_by_key(|(time, _)| *time);
        lines
            .iter()
            .map(|(time, line)| format!("{} {line}\n", time.format("%a %H:%M:%S")))
            .collect()
    }

    /// The guard never refuses what the planner has decided, unless one of the two has a bug.
    pub(super) fn judge_history(&self) {
        let events = self.events();
        self.witness().read_history(&events);
        let is_refusal = |event: &Event| matches!(&event.what, EventKind::Failed { error, .. } if error.contains("the guard refused"));
        assert!(
            !events.iter().any(is_refusal),
            "the guard refused a step\n{}",
            self.transcript()
        );
    }

    /// With `KEDGE_TRANSCRIPTS=DIR`, so that what two commits do can be compared.
    pub(super) fn save_transcript(&self) {
        let Some(dir) = std::env::var_os("KEDGE_TRANSCRIPTS") else {
            return;
        };
        let path = std::path::Path::new(&dir).join(std::thread::current().name().unwrap());
        let mut file = std::fs::File::options()
            .append(true)
            .create(true)
            .open(path)
            .unwrap();
        std::io::Write::write_all(&mut file, format!("{}----\n", self.transcript()).as_bytes())
            .unwrap();
    }

    /// The alerts of one kind that were raised so far.
    pub fn alerts(&self, wanted: FindingKind) -> Vec<String> {
        let is_wanted =
            |event: &Event| matches!(event.what, EventKind::Alert { kind, .. } if kind == wanted);
        self.events()
            .into_iter()
            .filter(is_wanted)
            .map(|event| text::event(&event))
            .collect()
    }

    /// The objects for which the first step of this action was taken, in order.
    pub fn order_of(&self, wanted: Action) -> Vec<String> {
        let is_wanted = |event: &Event| matches!(event.what, EventKind::Step { action, .. } if action == wanted);
        let mut objects: Vec<_> = self
            .events()
            .into_iter()
            .filter(is_wanted)
            .filter_map(|event| event.object)
            .collect();
        objects.dedup();
        objects
    }
}
