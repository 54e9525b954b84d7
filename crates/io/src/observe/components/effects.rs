//! The effects of each step that may be due for a component.

use secrecy::ExposeSecret;

use super::renders::{Renders, Request};
use super::{Cache, Reader};
use crate::clients::helm;
use crate::clients::kubernetes::Error;
use kedge_model::{DiffResult, Forecast, LiveComponent, LiveObject, Redactor, ReleaseName};

impl Reader<'_> {
    /// A component that equals Git costs nothing here.
    pub async fn add_effects(
        &self,
        live: &mut LiveComponent,
        cache: &mut Cache,
    ) -> Result<(), Error> {
        let server = self.server;
        let name = ReleaseName {
            namespace: self.namespace().unwrap_or_default(),
            name: self.name,
        };
        live.redactor = Redactor::new(self.name, self.component, self.mark, live.release.as_ref());
        for object in live
            .early
            .iter_mut()
            .chain(&mut live.late)
            .chain(&mut live.released)
        {
            if matches!(object.diff, DiffResult::Differs(_) | DiffResult::Refused(_)) {
                object.effects = server
                    .effects_of_apply(name, std::slice::from_ref(&object.wanted))
                    .await?;
            }
        }
        let prunables: Vec<_> = live
            .prunables
            .iter()
            .map(|prunable| prunable.entry.id.clone())
            .collect();
        live.removal = server.effects_of_delete(name, &prunables).await?;
        if let Some(release) = live
            .release
            .as_ref()
            .filter(|release| release.is_installed())
        {
            let is_dropped = self
                .component
                .is_none_or(|component| component.release.is_none());
            let failed = self
                .mark
                .and_then(|mark| mark.operation.as_ref())
                .filter(|operation| operation.failure.is_some());
            if is_dropped && release.is_of(&self.cluster.site) {
                live.removal
                    .add(&server.effects_of_uninstall(name, release).await?);
            }
            if let Some(to) = failed.and_then(|operation| operation.back_to) {
                live.rollback = server.effects_of_rollback(name, release, to).await?;
            }
        }
        let Some(request) = self.render_request(live) else {
            cache.renders = Renders::default();
            return Ok(());
        };
        live.forecast = match cache.renders.get(request).await {
            None => Forecast::Pending,
            Some(Ok(render)) => {
                live.redactor.allow(&render.contents.vocabulary);
                Forecast::Known(
                    server
                        .effects_of_install(name, live.release.as_ref(), &render.contents)
                        .await?,
                )
            }
            Some(Err(helm::Error::Refused(why))) => Forecast::Refused(why.clone()),
            Some(Err(helm::Error::Interrupted(why))) => Forecast::Unavailable {
                why: why.clone(),
                failures: cache.renders.failures,
            },
        };
        Ok(())
    }

    /// None unless helm is to install Git's release, and can.
    fn render_request<'a>(&'a self, live: &'a LiveComponent) -> Option<Request<'a>> {
        let Self {
            server, cluster, ..
        } = *self;
        let component = self
            .component
            .filter(|component| Some(&*component.namespace) == self.namespace())?;
        let release = component.release.as_ref()?;
        let installed = live.release.as_ref().filter(|latest| latest.is_installed());
        if installed
            .is_some_and(|latest| latest.is_pending() || release.is_met_by(latest, &cluster.site))
            || !helm::is_installed()
        {
            return None;
        }
        let origin = &release.chart.origin;
        let access = origin.access().cloned().unwrap_or_default();
        let stale_renders = self
            .mark
            .and_then(|mark| mark.operation.as_ref())
            .map_or(0, |operation| operation.stale_renders);
        let state = format!(
            "{:?} {stale_renders}",
            installed.map(|latest| latest.revision)
        );
        let login = access
            .login
            .iter()
            .flat_map(|(user, password)| [user.expose_secret(), password.expose_secret()]);
        let parts = [
            &release.inputs,
            &component.namespace,
            origin.address().unwrap_or_default(),
            &state,
        ];
        let inputs = cluster
            .bundle
            .salted_digest(parts.into_iter().chain(login).chain(access.ca.as_deref()));

        let settled: Vec<_> = self
            .marks
            .values()
            .flatten()
            .map(|mark| &mark.settled)
            .collect();
        let is_in_place = |object: &LiveObject| {
            matches!(object.diff, DiffResult::Equal) && object.unhealthy_reason.is_none()
        };
        let early: Vec<_> = live.early.iter().map(is_in_place).collect();
        let cluster_state = format!(
            "{} {settled:?} {early:?} {}",
            component.target,
            live.prunables.len()
        );
        let is_upgrade = installed.is_some();
        let redactor = &live.redactor;
        Some(Request {
            server,
            cluster,
            component,
            release,
            is_upgrade,
            redactor,
            inputs,
            cluster_state,
        })
    }
}
