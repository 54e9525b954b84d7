//! What becomes of a step that the guard refuses. Its rules are tested beside the planner's.

use std::sync::Arc;

use kedge::reconcile::Reconciler;
use kedge_io::journal::{Journal, MemoryJournal};
use kedge_model::{EventKind, MarkStep, ProxmoxStep, Scope, Step};
use tokio::time::sleep;

use super::Lab;
use super::lab::{MINUTE, destructive};

#[tokio::test(start_paused = true)]
async fn a_planner_bug_writes_nothing_and_is_reported() {
    let mut lab = Lab::built().await;
    lab.root_on("demo-cp1", "PUT", "/config", &[("name", "renamed")]);
    let input = lab.input(destructive());
    // The lab fails a test in whose own journal the guard has refused a step.
    let journal = Arc::new(MemoryJournal::default());
    let mut reconciler = Reconciler::new(Scope::Cluster("demo".into()), lab.context(&journal));
    let mut plan = reconciler.observe_and_plan(&input).await;
    let Ok(Step::Mark(MarkStep::Edit { edit, .. })) = &plan.changes[0].next else {
        panic!("{:?}", plan.changes)
    };
    plan.changes[0].next = Ok(ProxmoxStep::StopVm(edit.vm().unwrap().clone()).into());

    let writes = lab.writes();
    reconciler.start_ready_steps(&plan, &input);
    sleep(MINUTE).await;

    assert_eq!(lab.writes(), writes);
    let errors = journal.events().filter_map(|event| match event.what {
        EventKind::Failed { error, .. } => Some(error),
        _ => None,
    });
    assert_eq!(
        errors.collect::<Vec<_>>(),
        [
            "cannot stop the VM: the guard refused this step, which is a bug in kedge: demo-cp1 is not being removed"
        ]
    );
}
