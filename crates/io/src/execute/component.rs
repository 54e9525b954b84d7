//! Steps on a component.

use std::time::Duration;

use super::{Done, OnCluster, not_yet};
use crate::clients::helm::{Fetched, Helm};
use crate::clients::kubernetes::{Error, Manager, Server};
use kedge_model::{
    Effects, LiveRelease, Manifest, Release, ReleaseMark, ReleaseName, Setback, SetbackKind, Task, Work,
};

/// As long as helm waits for the CRDs that it installs.
const CRD_TIMEOUT: Duration = Duration::from_secs(60);
const CRD_POLL: Duration = Duration::from_millis(100);

impl OnCluster<'_> {
    pub(super) async fn work(&self, work: &Work) -> Done {
        let Work { name, namespace, revision, task, redactor, .. } = work;
        let server = self.clients.kubernetes.at(work.server);
        let release = release_name(work);
        let helm = || Helm::open(&self.cluster.bundle, work.server, self.clock.now(), release, work.timeout, redactor);
        match task {
            Task::Record(_) => begin(&server, work).await,
            Task::Forget => Ok(server.delete_mark(name).await?),
            Task::Apply(manifests) => {
                apply(&server, work, manifests, Manager::Component(name)).await?;
                match &work.receipt {
                    Some(mark) => Ok(server.set_mark(name, mark).await?),
                    None => Ok(()),
                }
            }
            Task::Restore(manifests) => apply(&server, work, manifests, Manager::Helm).await,
            Task::Delete(objects) => {
                check(work, server.effects_of_delete(release, objects).await)?;
                begin(&server, work).await?;
                for id in objects {
                    server.delete(id).await.map_err(|error| redacted(work, error))?;
                }
                Ok(())
            }
            Task::Install(release, mark) => install(&server, work, &helm().await?, release, mark).await,
            Task::RollBack(to) => {
                let helm = helm().await?;
                if let Some(latest) = latest(&server, work).await? {
                    check(work, server.effects_of_rollback(release, &latest, *to).await)?;
                }
                begin(&server, work).await?;
                Ok(helm.roll_back(*to).await?)
            }
            Task::Uninstall => {
                let helm = helm().await?;
                if let Some(latest) = latest(&server, work).await? {
                    check(work, server.effects_of_uninstall(release, &latest).await)?;
                }
                begin(&server, work).await?;
                Ok(helm.uninstall().await.map_err(|error| Setback { kind: SetbackKind::Failed, ..error.into() })?)
            }
            Task::Unlock => {
                let unlocked = server.unlock(namespace, name, revision.unwrap_or_default()).await;
                unlocked.map_err(|error| redacted(work, error))
            }
        }
    }
}

/// The chart may have been published again since the plan, or may see another cluster, so the very files that are
/// to be installed are rendered once more.
async fn install(server: &Server, work: &Work, helm: &Helm<'_>, release: &Release, mark: &ReleaseMark) -> Done {
    let chart = helm.fetch(release).await?;
    let latest = latest(server, work).await?.filter(LiveRelease::is_installed);
    begin(server, work).await?;
    if latest.is_none() {
        create_crds(server, work, helm, &chart, release).await?;
    }
    let contents = helm.dry_run(&chart, release).await?;
    if let Err(setback) = check(work, server.effects_of_install(release_name(work), latest.as_ref(), &contents).await) {
        if let Some(mark) = &work.if_stale {
            server.set_mark(&work.name, mark).await?;
        }
        return Err(setback);
    }
    Ok(helm.install(&chart, release, mark).await?)
}

/// Those under `crds/` that are missing. One that exists may be someone else's, and stays as it is.
async fn create_crds(server: &Server, work: &Work, helm: &Helm<'_>, chart: &Fetched, release: &Release) -> Done {
    let manifests = helm.crds(server, chart, release).await?;
    for manifest in &manifests {
        server.create(manifest).await.map_err(|error| not_applied(work, manifest, error))?;
    }
    let deadline = tokio::time::Instant::now() + CRD_TIMEOUT;
    for Manifest { id, .. } in manifests.iter().filter(|manifest| manifest.id.is_crd()) {
        while !server.is_ready(id).await? {
            if tokio::time::Instant::now() >= deadline {
                return Err(Setback { kind: SetbackKind::Rejected, reason: format!("{id} is not Established") });
            }
            tokio::time::sleep(CRD_POLL).await;
        }
    }
    Ok(())
}

fn release_name(work: &Work) -> ReleaseName<'_> {
    ReleaseName { namespace: &work.namespace, name: &work.name }
}

async fn latest(server: &Server, work: &Work) -> Result<Option<LiveRelease>, Setback> {
    let revisions = server.revisions(&work.namespace, &work.name).await?;
    server.release(&work.namespace, &work.name, &revisions).await.map_err(|error| redacted(work, error))
}

fn check(work: &Work, effects: Result<Effects, Error>) -> Done {
    if work.named.covers(&effects.map_err(|error| redacted(work, error))?) {
        return Ok(());
    }
    Err(not_yet("it would delete or take over more than the plan named"))
}

fn redacted(work: &Work, error: Error) -> Setback {
    let Setback { kind, reason } = error.into();
    Setback { kind, reason: work.redactor.error(&reason) }
}

fn not_applied(work: &Work, manifest: &Manifest, error: Error) -> Setback {
    let kind = match () {
        _ if error.is_refusal() => SetbackKind::Rejected,
        _ if error.is_early() => SetbackKind::NotYet,
        _ => SetbackKind::Failed,
    };
    Setback { kind, reason: format!("{}: {}", work.redactor.object(&manifest.id), redacted(work, error).reason) }
}

/// Checks that nobody else has turned to the release, and writes the mark.
async fn begin(server: &Server, work: &Work) -> Done {
    if work.task.needs_helm() || matches!(work.task, Task::Restore(_)) {
        let latest = server.revisions(&work.namespace, &work.name).await?.pop();
        let is_going = latest.as_ref().is_some_and(|latest| latest.status == "uninstalling");
        if latest.map(|latest| latest.number) != work.revision || (is_going && !matches!(work.task, Task::Uninstall)) {
            return Err(not_yet("the release has changed meanwhile"));
        }
    }
    match &work.mark {
        Some(mark) => Ok(server.set_mark(&work.name, mark).await?),
        None => Ok(()),
    }
}

/// One object's refusal does not keep the others from being put right.
async fn apply(server: &Server, work: &Work, manifests: &[Manifest], manager: Manager<'_>) -> Done {
    check(work, server.effects_of_apply(release_name(work), manifests).await)?;
    begin(server, work).await?;
    let mut outcome = Ok(());
    for manifest in manifests {
        let applied = server.apply(manifest, manager).await.map_err(|error| not_applied(work, manifest, error));
        outcome = outcome.and(applied);
    }
    outcome
}
