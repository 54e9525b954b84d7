//! How a process's commit stands to those in a lease.

use super::Keeper;
use crate::lease::Wish;
use crate::lease::record::Record;
use kedge_base::problem::Problem;

impl Keeper {
    pub(super) async fn compare_history(
        &mut self,
        record: &Record,
        wish: &Wish,
    ) -> Result<(), Problem> {
        let own = wish.history.commit();
        // After history was cut back, the commit that was cut off looks like the newer one.
        let is_undone = own.is_some() && record.undone.as_deref() == own;
        self.standing.ahead = match &record.commit {
            Some(commit) if [wish.overruled.as_deref(), own].contains(&Some(commit)) => None,
            Some(commit) if is_undone || !self.includes(commit, wish).await? => {
                Some(commit.clone())
            }
            _ => None,
        };
        let leaders = record.leader.as_ref().and_then(|it| it.commit.as_deref());
        self.standing.is_leader_behind = match leaders {
            Some(commit) if Some(commit) != own => self.includes(commit, wish).await?,
            _ => false,
        };
        Ok(())
    }

    pub(super) async fn includes(&mut self, commit: &str, wish: &Wish) -> Result<bool, Problem> {
        let key = (wish.history.commit().map(String::from), commit.to_owned());
        if key.0.as_deref() == Some(commit) {
            return Ok(true);
        }
        if let Some(known) = self.ancestry.get(&key) {
            return Ok(*known);
        }
        let includes = wish.history.includes(commit).await?;
        self.ancestry.retain(|(own, _), _| *own == key.0);
        self.ancestry.insert(key, includes);
        Ok(includes)
    }
}
