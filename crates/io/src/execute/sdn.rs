//! Staging and applying the SDN under its lock, whose token the journal keeps through a kill.

use super::{OnProxmox, StepResult, retry};
use crate::clients::proxmox::Error;
use kedge_base::problem::Problem;
use kedge_model::{LiveSdn, SdnUpdate, StepError, StepErrorKind, unmet};

impl OnProxmox<'_> {
    pub(super) async fn apply_sdn(&self, update: &SdnUpdate) -> StepResult {
        let token = if update.has_lock {
            Some(self.lock_sdn(update.is_begun).await?)
        } else {
            None
        };
        let token = token.as_deref();
        // Until this has passed, what is staged may be someone else's, and must not be rolled back.
        let live = match self.recheck_sdn(update).await {
            Ok(live) => live,
            Err(step_error) => return self.unlock_sdn(token).await.and(Err(step_error)),
        };
        match (self.stage_and_apply(update, &live, token).await, token) {
            (Ok(()), _) => self.forget_token(),
            (Err(step_error), Some(_)) if step_error.kind != StepErrorKind::Retry => {
                self.abandon_sdn().await.and(Err(step_error))
            }
            (Err(step_error), _) => Err(step_error),
        }
    }

    /// While kedge holds the lock, whatever is staged is its own, but for routing objects.
    pub(super) async fn abandon_sdn(&self) -> StepResult {
        let Some(kept) = self.journal.sdn_token(&self.settings.name) else {
            return Ok(());
        };
        // Where there is no lock, any token passes. Only taking it shows that a person has broken
        // it.
        match self.client.lock_sdn(false).await {
            Err(error) if error.has_sdn_staged() => self.forget_token(),
            Ok(token) => {
                self.keep_token(&token);
                self.unlock_sdn(Some(&token)).await
            }
            Err(error)
                if error.is_sdn_locked() && !self.client.staged_routing().await?.is_empty() =>
            {
                self.unlock_sdn(Some(&kept)).await
            }
            Err(error) if error.is_sdn_locked() => match self.client.roll_back_sdn(&kept).await {
                Err(error) if !error.is_sdn_locked() => Err(error.into()),
                _ => self.forget_token(),
            },
            Err(error) => Err(error.into()),
        }
    }

    fn keep_token(&self, token: &str) {
        self.journal.set_sdn_token(&self.settings.name, Some(token));
    }

    fn forget_token(&self) -> StepResult {
        self.journal.set_sdn_token(&self.settings.name, None);
        Ok(())
    }

    async fn lock_sdn(&self, despite_staged: bool) -> Result<String, StepError> {
        let token = match self.client.lock_sdn(despite_staged).await {
            Err(error) if error.has_sdn_staged() => {
                return Err(retry("someone else has staged an edit"));
            }
            Err(error) if error.is_sdn_locked() => {
                self.journal.sdn_token(&self.settings.name).ok_or(error)
            }
            taken => taken,
        };
        let token = token.map_err(of_lock)?;
        self.keep_token(&token);
        Ok(token)
    }

    async fn unlock_sdn(&self, token: Option<&str>) -> StepResult {
        let Some(token) = token else { return Ok(()) };
        match self.client.unlock_sdn(token).await {
            Err(error) if !error.is_sdn_locked() => Err(error.into()),
            _ => self.forget_token(),
        }
    }

    async fn recheck_sdn(&self, update: &SdnUpdate) -> Result<LiveSdn, StepError> {
        let live = self.client.sdn(&update.hosts).await?;
        if let Some(edit) = live.foreign_edits(&update.wanted).first() {
            return Err(retry(format!("someone else has staged an edit of {edit}")));
        }
        match update
            .wanted
            .0
            .keys()
            .find(|id| live.applied(id).is_some() != update.existing.contains(id))
        {
            Some(id) => Err(retry(format!("{id} has changed"))),
            None => Ok(live),
        }
    }

    async fn stage_and_apply(
        &self,
        update: &SdnUpdate,
        live: &LiveSdn,
        token: Option<&str>,
    ) -> StepResult {
        for (id, fields) in &update.wanted.0 {
            let staged = live
                .objects
                .get(id)
                .and_then(|object| object.staged.as_ref());
            if staged.is_none_or(|staged| unmet(fields, staged).next().is_some()) {
                self.client
                    .stage_sdn(id, fields, staged, token)
                    .await
                    .map_err(of_lock)?;
            }
        }
        // No lock covers the hosts' own interfaces.
        self.recheck_sdn(update).await?;
        self.client.apply_sdn(token).await.map_err(of_lock)
    }
}

fn of_lock(error: Error) -> StepError {
    let hint = "if nobody is at work on it, run `pvesh delete /cluster/sdn/lock --force 1` as root on a host";
    if error.is_sdn_locked() {
        Problem::new("the SDN is locked, and kedge does not have the token")
            .hint(hint)
            .into()
    } else {
        error.into()
    }
}
