//! Steps on a component.

use kedge_model::ReleaseStatus;

use super::{OnCluster, StepResult, retry};
use crate::clients::helm::{Helm, Manner, Purpose};
use crate::clients::kubernetes::{Error, Heir, Manager, Server};
use kedge_model::{
    ComponentAction, ComponentStep, Effects, LiveRelease, Manifest, ObjectId, Release, ReleaseMark,
    ReleaseName, StepError, StepErrorKind, Takeover,
};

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
            ComponentAction::ApplyCrds(manifests) => {
                apply(&server, step, manifests, Manager::Crds(name)).await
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
                let is_server_side = server.is_server_side(release, *to).await?;
                begin(&server, step).await?;
                Ok(helm.roll_back(*to, is_server_side).await?)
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
    let name = release_name(step);
    let purpose = match latest {
        Some(_) => Purpose::Upgrade,
        None => Purpose::Install,
    };
    let contents = helm.dry_run(server, &chart, release, purpose).await?;
    let takeover = server.takeover(name, latest.as_ref(), &contents).await;
    let takeover = takeover.map_err(|error| redacted(step, error))?;
    let effects = server
        .effects_of_install(name, latest.as_ref(), &contents, &takeover)
        .await;
    if let Err(step_error) = check(step, effects) {
        if let Some(mark) = &step.if_stale {
            server.set_mark(&step.name, mark).await?;
        }
        return Err(step_error);
    }
    let is_server_side = is_server_side(server, name, latest.as_ref(), &takeover).await;
    let manner = Manner {
        is_server_side: is_server_side.map_err(|error| redacted(step, error))?,
        skips_hooks: takeover.skips_hooks,
    };
    for object in &takeover.objects {
        let id = &object.wanted.id;
        let handed_over = server.hand_over(id, Heir::Release(name)).await;
        handed_over.map_err(|error| not_applied(step, id, error))?;
    }
    helm.install(&chart, release, mark, manner).await?;
    finish_takeover(server, step, &takeover).await
}

/// A release goes on as it began, since some charts work in only one way. A new one is applied
/// server-side, unless an object that it takes over shows that it cannot be.
async fn is_server_side(
    server: &Server,
    name: ReleaseName<'_>,
    latest: Option<&LiveRelease>,
    takeover: &Takeover,
) -> Result<bool, Error> {
    if let Some(latest) = latest {
        let revision = latest.last_deployed().unwrap_or(latest.revision);
        return server.is_server_side(name, revision).await;
    }
    for object in &takeover.objects {
        if !server.takes_server_side(&object.wanted).await? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// Client-side, helm leaves a custom resource that it adopts as it is. If kedge is killed before
/// this, a repair does the same.
async fn finish_takeover(server: &Server, step: &ComponentStep, takeover: &Takeover) -> StepResult {
    let differing = || takeover.objects.iter().filter(|object| object.differs());
    if differing().next().is_none() {
        return Ok(());
    }
    let Some(release) = latest(server, step).await? else {
        return Ok(());
    };
    for manifest in &release.contents.manifests {
        if differing().any(|object| object.wanted.id == manifest.id) {
            let applied = server.apply(manifest, Manager::Helm).await;
            applied.map_err(|error| not_applied(step, &manifest.id, error))?;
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

fn not_applied(step: &ComponentStep, id: &ObjectId, error: Error) -> StepError {
    let kind = match () {
        _ if error.is_refusal() => StepErrorKind::Rejected,
        _ if error.is_early() => StepErrorKind::Retry,
        _ => StepErrorKind::Failed,
    };
    StepError {
        kind,
        reason: format!(
            "{}: {}",
            step.redactor.object(id),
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
        let id = &manifest.id;
        let applied = async {
            // A namespace is shared.
            if !matches!(manager, Manager::Helm) && !id.is_namespace() {
                server.hand_over(id, Heir::Component(&step.name)).await?;
            }
            server.apply(manifest, manager).await
        };
        outcome = outcome.and(applied.await.map_err(|error| not_applied(step, id, error)));
    }
    outcome
}
