//! `apply`'s progress on stderr: a line for each step and, on a terminal, a live row for each node
//! at work.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::Duration;

use console::style;
use indicatif::{MultiProgress, ProgressBar, ProgressStyle};

use super::{escape_control, text};
use crate::reconcile::Listener;
use kedge_model::{Blocker, Change, Event, EventKind, Plan, Scope};

#[derive(Default)]
pub struct Progress {
    bars: MultiProgress,
    rows: Mutex<BTreeMap<(Scope, String), ProgressBar>>,
}

impl Progress {
    pub fn clear(&self) {
        for row in std::mem::take(&mut *self.rows.lock().expect("no holder panics")).values() {
            row.finish_and_clear();
        }
    }
}

impl Listener for Progress {
    fn happened(&self, event: &Event) {
        let mark = match event.what {
            EventKind::Applied { .. } | EventKind::Corrected { .. } => style("✓").green(),
            EventKind::Failed { .. } => style("✗").red(),
            // A scope's alerts are among the findings at the end.
            EventKind::Alert { .. } if event.scope.is_none() => style("!").yellow(),
            EventKind::Step { .. } if self.bars.is_hidden() => style("·"),
            EventKind::Waiting {
                on: Blocker::Health,
                ..
            } => style("…"),
            _ => return,
        };
        self.bars
            .suspend(|| eprintln!("{} {}", mark.for_stderr(), text::event(event)));
    }

    fn planned(&self, scope: &Scope, plan: &Plan) {
        let doing = |change: &Change| match &change.next {
            Ok(step) => Some((change.held_by_budget.clone()).unwrap_or_else(|| step.to_string())),
            Err(wait) => matches!(wait.blocker(), Blocker::Progress | Blocker::Health)
                .then(|| wait.to_string()),
        };
        let name = |change: &Change| {
            change
                .object
                .node()
                .map_or_else(|| change.object.to_string(), String::from)
        };
        let active: BTreeMap<_, _> = plan
            .changes
            .iter()
            .rev()
            .filter_map(|change| Some((name(change), doing(change)?)))
            .collect();
        let mut rows = self.rows.lock().expect("no holder panics");
        let is_idle = |(of, name): &(Scope, String), _: &mut ProgressBar| {
            of == scope && !active.contains_key(name)
        };
        for (_, row) in rows.extract_if(.., is_idle) {
            row.finish_and_clear();
        }
        if self.bars.is_hidden() {
            return;
        }
        for (name, doing) in active {
            let row = rows
                .entry((scope.clone(), name.clone()))
                .or_insert_with(|| {
                    let style = ProgressStyle::with_template(
                        "{spinner:.cyan} {prefix:.bold} {wide_msg} {elapsed:.dim}",
                    )
                    .expect("a valid template");
                    let row = self.bars.add(
                        ProgressBar::new_spinner()
                            .with_style(style)
                            .with_prefix(escape_control(&name)),
                    );
                    row.enable_steady_tick(Duration::from_millis(120));
                    row
                });
            let doing = doing.strip_prefix(&format!("{name} ")).unwrap_or(&doing);
            row.set_message(escape_control(doing));
        }
    }
}
