//! Steps on a component.

use kedge_model::ReleaseStatus;
use std::time::Duration;

use super::{OnCluster, StepResult, retry};
use crate::clients::helm::{Fetched, Helm};
use crate::clients::kubernetes::{Error, Manager, Server};
use kedge_model::{
    ComponentAction, ComponentStep, Effects, LiveRelease, Manifest, Release, ReleaseMark,
    ReleaseName, StepError, StepErrorKind,
};

/// As long as helm waits for the CRDs that it installs.
const CRD_TIMEOUT: Duration = Duration::from_secs(60);
const CRD_POLL: Duration = Duration::from_millis(100);

impl OnCluster<'_> {
    pub(super) async fn run_on_component(&self, step: &ComponentStep) -> StepResult {
        let ComponentStep {
            name,
            namespace,
            revision,
            action,
            redactor,
            ..
        } = step;
        let server = self.clients.kubernetes.at(step.server);
        let release = release_name(step);
        let helm = || {
            Helm::open(
                &self.cluster.bundle,
                step.server,
                self.clock.now(),
                release,
                step.timeout,
                redactor,
            )
        };
        match action {
            ComponentAction::Record(_) => begin(&server, step).await,
            ComponentAction::Forget => Ok(server.delete_mark(name).await?),
            ComponentAction::Apply(manifests) => {
                apply(&server, step, manifests, Manager::Component(name)).await?;
                match &step.mark_after {
                    Some(mark) => Ok(server.set_mark(name, mark).await?),
                    None => Ok(()),
                }
            }
            ComponentAction::Restore(manifests) => {
                apply(&server, step, manifests, Manager::Helm).await
            }
            ComponentAction::Delete(objects) => {
                check(step, server.effects_of_delete(release, objects).await)?;
                begin(&server, step).await?;
                for id in objects {
                    server
                        .delete(id)
                        .await
                        .map_err(|error| redacted(step, error))?;
                }
                Ok(())
            }
            ComponentAction::Install(release, mark) => {
                install(&server, step, &helm().await?, release, mark).await
            }
            ComponentAction::RollBack(to) => {
                let helm = helm().await?;
                if let Some(latest) = latest(&server, step).await? {
                    check(
                        step,
                        server.effects_of_rollback(release, &latest, *to).await,
                    )?;
                }
                begin(&server, step).await?;
                Ok(helm.roll_back(*to).await?)
            }
            ComponentAction::Uninstall => {
                let helm = helm().await?;
                if let Some(latest) = latest(&server, step).await? {
                    check(step, server.effects_of_uninstall(release, &latest).await)?;
                }
                begin(&server, step).await?;
                Ok(helm.uninstall().await.map_err(|error| StepError {
                    kind: StepErrorKind::Failed,
                    ..error.into()
                })?)
            }
            ComponentAction::Unlock => {
                let unlocked = server
                    .unlock(namespace, name, revision.unwrap_or_default())
                    .await;
                unlocked.map_err(|error| redacted(step, error))
            }
        }
    }
}

/// The chart may have been published again since the plan, or may see another cluster, so the very
/// files that are to be installed are rendered once more.
async fn install(
    server: &Server,
    step: &ComponentStep,
    helm: &Helm<'_>,
    release: &Release,
    mark: &ReleaseMark,
) -> StepResult {
    let chart = helm.fetch(release).await?;
    let latest = latest(server, step)
        .await?
        .filter(LiveRelease::is_installed);
    begin(server, step).await?;
    if latest.is_none() {
        create_crds(server, step, helm, &chart, release).await?;
    }
    let contents = helm.dry_run(&chart, release).await?;
    if let Err(step_error) = check(
        step,
        server
            .effects_of_install(release_name(step), latest.as_ref(), &contents)
            .await,
    ) {
        if let Some(mark) = &step.if_stale {
            server.set_mark(&step.name, mark).await?;
        }
        return Err(step_error);
    }
    Ok(helm.install(&chart, release, mark).await?)
}

/// Those under `crds/` that are missing. One that exists may be someone else's, and stays as it is.
async fn create_crds(
    server: &Server,
    step: &ComponentStep,
    helm: &Helm<'_>,
    chart: &Fetched,
    release: &Release,
) -> StepResult {
    let manifests = helm.crds(server, chart, release).await?;
    for manifest in &manifests {
        server
            .create(manifest)
            .await
            .map_err(|error| not_applied(step, manifest, error))?;
    }
    let deadline = tokio::time::Instant::now() + CRD_TIMEOUT;
    for Manifest { id, .. } in manifests.iter().filter(|manifest| manifest.id.is_crd()) {
        while !server.is_ready(id).await? {
            if tokio::time::Instant::now() >= deadline {
                return Err(StepError {
                    kind: StepErrorKind::Rejected,
                    reason: format!("{id} is not Established"),
                });
            }
            tokio::time::sleep(CRD_POLL).await;
        }
    }
    Ok(())
}

fn release_name(step: &ComponentStep) -> ReleaseName<'_> {
    ReleaseName {
        namespace: &step.namespace,
        name: &step.name,
    }
}

async fn latest(server: &Server, step: &ComponentStep) -> Result<Option<LiveRelease>, StepError> {
    let revisions = server.revisions(&step.namespace, &step.name).await?;
    server
        .release(&step.namespace, &step.name, &revisions)
        .await
        .map_err(|error| redacted(step, error))
}

fn check(step: &ComponentStep, effects: Result<Effects, Error>) -> StepResult {
    if step
        .named
        .covers(&effects.map_err(|error| redacted(step, error))?)
    {
        return Ok(());
    }
    Err(retry(
        "it would delete or take over more than the plan named",
    ))
}

fn redacted(step: &ComponentStep, error: Error) -> StepError {
    let StepError { kind, reason } = error.into();
    StepError {
        kind,
        reason: step.redactor.error(&reason),
    }
}

fn not_applied(step: &ComponentStep, manifest: &Manifest, error: Error) -> StepError {
    let kind = match () {
        _ if error.is_refusal() => StepErrorKind::Rejected,
        _ if error.is_early() => StepErrorKind::Retry,
        _ => StepErrorKind::Failed,
    };
    StepError {
        kind,
        reason: format!(
            "{}: {}",
            step.redactor.object(&manifest.id),
            redacted(step, error).reason
        ),
    }
}

/// Checks that nobody else has turned to the release, and writes the mark.
async fn begin(server: &Server, step: &ComponentStep) -> StepResult {
    if step.action.needs_helm() || matches!(step.action, ComponentAction::Restore(_)) {
        let latest = server.revisions(&step.namespace, &step.name).await?.pop();
        let is_going = latest
            .as_ref()
            .is_some_and(|latest| latest.status == ReleaseStatus::Uninstalling);
        if latest.map(|latest| latest.number) != step.revision
            || (is_going && !matches!(step.action, ComponentAction::Uninstall))
        {
            return Err(retry("the release has changed meanwhile"));
        }
    }
    match &step.mark {
        Some(mark) => Ok(server.set_mark(&step.name, mark).await?),
        None => Ok(()),
    }
}

/// One object's refusal does not keep the others from being put right.
async fn apply(
    server: &Server,
    step: &ComponentStep,
    manifests: &[Manifest],
    manager: Manager<'_>,
) -> StepResult {
    check(
        step,
        server.effects_of_apply(release_name(step), manifests).await,
    )?;
    begin(server, step).await?;
    let mut outcome = Ok(());
    for manifest in manifests {
        let applied = server
            .apply(manifest, manager)
            .await
            .map_err(|error| not_applied(step, manifest, error));
        outcome = outcome.and(applied);
    }
    outcome
}
