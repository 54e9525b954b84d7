//! How many workers may be down at once: as a test has declared, or as the site on disk has it.

use std::path::{Path, PathBuf};

use kedge_base::yaml;

use super::Referee;

impl Referee {
    pub fn follow_site(&mut self, site: PathBuf) {
        self.site = Some(site);
    }

    /// Beside one that is taken down, in a cluster that has so many `workers`.
    pub(super) fn other_workers_down(&self, cluster: &str, workers: usize) -> usize {
        match (&self.declared, &self.site) {
            (Some(declared), _) => declared.other_workers_down,
            (None, Some(site)) => limit_in(site, cluster, workers)
                .unwrap_or(1)
                .saturating_sub(1),
            (None, None) => 0,
        }
    }
}

fn limit_in(site: &Path, cluster: &str, workers: usize) -> Option<usize> {
    let bytes = std::fs::read(site.join(format!("clusters/{cluster}.yaml"))).ok()?;
    let file = yaml::documents(yaml::text(&bytes).ok()?).ok()?.pop()?;
    let limit = file.at(&["policy", "maxUnavailable"])?.as_text()?;
    match limit.strip_suffix('%') {
        Some(percent) => Some(workers * percent.trim().parse::<usize>().ok()? / 100),
        None => limit.parse().ok(),
    }
}
