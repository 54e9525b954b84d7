//! `plan` and `apply` in a lab.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use kedge::reconcile::{self, Input};
use kedge::report::Report;
use kedge_model::{Action, Event, EventKind, RunOptions};

use super::{HOUR, Lab, interactive};

impl Lab {
    pub async fn plan(&mut self) -> Report {
        let input = self.input(interactive());
        self.preview(&input).await
    }

    async fn preview(&self, input: &Input) -> Report {
        let (writes, journal, looked) = (
            self.writes(),
            Arc::new((*self.journal).clone()),
            self.clock.now(),
        );
        let report =
            Report::of_all(&reconcile::plan(&self.context(&journal), input, input.scopes()).await);
        assert!(
            self.daemon.is_some() || self.writes() == writes,
            "plan wrote"
        );
        self.witness().hear(&report, &input.desired, looked);
        report
    }

    pub async fn apply(&mut self, options: RunOptions) -> Report {
        let input = self.input(options);
        self.apply_input(input).await
    }

    /// Also asserts that what `plan` listed is what was done, or else remains.
    pub async fn apply_input(&mut self, input: Input) -> Report {
        let listed = |report: &Report| -> BTreeSet<_> {
            report
                .changes
                .iter()
                .map(|change| (change.object.clone(), change.action))
                .collect()
        };
        let (planned, before) = (listed(&self.preview(&input).await), self.events().len());
        let remaining = self.apply_unforeseen(input).await;
        let stepped = |event: &Event| match event.what {
            EventKind::Step { action, .. } => Some((event.object.clone()?, action)),
            _ => None,
        };
        let done: BTreeSet<_> = self.events()[before..].iter().filter_map(stepped).collect();
        // The control planes render the manifests, so those differ only once a new config or
        // version is on them.
        let has_new_manifests = planned
            .iter()
            .any(|(_, action)| matches!(action, Action::Update | Action::Roll));
        let mut unlisted = &done - &planned;
        unlisted.retain(|(object, _)| !(has_new_manifests && object == "bootstrap manifests"));
        assert_eq!(
            unlisted,
            BTreeSet::new(),
            "apply did what plan had not listed\n{}",
            self.transcript()
        );
        assert_eq!(
            &(&planned - &done) - &listed(&remaining),
            BTreeSet::new(),
            "apply left out what plan had listed\n{}",
            self.transcript()
        );
        remaining
    }

    /// For work that only shows once other work is done.
    pub async fn apply_unforeseen(&mut self, input: Input) -> Report {
        let context = self.context(&self.journal);
        self.witness().before_apply(&input);
        let apply = tokio::time::timeout(
            HOUR * 12,
            reconcile::apply(&context, &input, input.scopes()),
        )
        .await;
        let report = Report::of_all(
            &apply.unwrap_or_else(|_| panic!("apply does not end\n{}", self.transcript())),
        );
        self.witness().after_apply();
        self.witness().hear(
            &report,
            &input.desired,
            self.clock.now() - Duration::from_secs(5),
        );
        report
    }

    /// Applies until in sync, after which another apply must write nothing.
    pub async fn converge(&mut self) {
        self.converge_with(interactive()).await;
    }

    pub async fn converge_with(&mut self, options: RunOptions) {
        let report = self.apply(options.clone()).await;
        assert!(report.in_sync, "{report:#?}\n{}", self.transcript());
        let writes = self.writes();
        assert!(self.apply(options).await.in_sync);
        assert_eq!(self.writes(), writes, "a converged pass wrote");
    }
}
