//! What kedge says and keeps, which a test shows to the referee.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use chrono::{NaiveDateTime, TimeDelta};

use super::{Referee, ViolationKind};
use crate::guests::Guests;
use kedge_base::Time;
use kedge_base::Version;

const SECRET_FIELDS: [&str; 6] = [
    "/machine/token",
    "/machine/ca/key",
    "/cluster/token",
    "/cluster/secret",
    "/cluster/ca/key",
    "/cluster/etcd/ca/key",
];
/// So much of a secret counts as a leak.
const TELLING: usize = 12;
const KEPT_BEFORE_CHANGES: TimeDelta = TimeDelta::days(14);

impl Guests {
    /// kedge has called a cluster in sync, after a pass that began at `pass_started`. `talos` is
    /// the version that Git wants.
    pub fn judge_in_sync(&mut self, cluster: &str, pass_started: Time, talos: Option<&Version>) {
        let noticed = pass_started - self.timeline.notice();
        let members = self.machines.values().filter(|machine| {
            machine
                .config()
                .is_some_and(|config| config.cluster_name == cluster)
                && self.has_joined(machine)
        });
        let untrue: Vec<_> = members
            .filter_map(|machine| {
                let boot = machine.boot.as_ref().filter(|boot| boot.started <= noticed);
                let server = boot.and_then(|boot| boot.static_pods[0].running.as_ref());
                let why = if !machine.is_serving()
                    && machine.down_since.is_some_and(|since| since <= noticed)
                {
                    "was down".to_owned()
                } else if server
                    .and_then(|server| server.crashing_since)
                    .is_some_and(|since| since <= noticed)
                {
                    "had no API server".to_owned()
                } else {
                    let version = &boot?.image.version;
                    talos
                        .filter(|wanted| *wanted != version)
                        .map(|wanted| format!("ran {version}, not {wanted}"))?
                };
                Some(format!(
                    "{cluster} was called in sync while {} {why}",
                    machine.node_name()
                ))
            })
            .collect();
        for detail in untrue {
            self.referee.record(ViolationKind::FalselyInSync, detail);
        }
    }

    /// Looks for either end of each secret, in any case and in base64.
    pub fn judge_output(&mut self, output: &str) {
        let configs = self
            .machines
            .values()
            .filter_map(|machine| machine.config());
        let own = configs
            .flat_map(|config| SECRET_FIELDS.map(|field| config.documents.field(field)?.as_str()))
            .flatten();
        let declared = self
            .referee
            .declared
            .iter()
            .flat_map(|declared| &declared.secrets)
            .map(String::as_str);
        let mut secrets: Vec<_> = own.chain(declared).collect();
        secrets.sort_unstable();
        secrets.dedup();
        let folded = output.to_lowercase();
        let shows = |secret: &str| {
            let letters: Vec<_> = secret.to_lowercase().chars().collect();
            // Every key in PEM begins and ends alike.
            let parts = if letters.len() > 64 {
                vec![&letters[letters.len() / 2..][..TELLING]]
            } else {
                let length = TELLING.min(letters.len());
                vec![&letters[..length], &letters[letters.len() - length..]]
            };
            parts
                .into_iter()
                .any(|part| folded.contains(&String::from_iter(part)))
                || output.contains(&BASE64_STANDARD_NO_PAD.encode(secret))
        };
        if secrets.into_iter().any(shows) {
            self.referee.record(
                ViolationKind::SecretShown,
                "kedge's output holds a secret".into(),
            );
        }
    }
}

impl Referee {
    /// They are gone through no fault of kedge's.
    pub fn forget_snapshots(&mut self) {
        self.snapshots.clear();
    }

    /// `names` are the files that are kept of a cluster now. Each that has gone since the last
    /// check must have expired.
    pub fn judge_snapshots(&mut self, names: Vec<String>, keep: usize) {
        let before = std::mem::replace(&mut self.snapshots, names);
        let gone = before
            .into_iter()
            .filter(|name| !self.snapshots.contains(name));
        let lost: Vec<_> = gone
            .filter(|name| !has_expired(name, &self.snapshots, keep))
            .collect();
        for name in lost {
            self.record(
                ViolationKind::DataDestroyed,
                format!("the snapshot {name} was deleted within its retention"),
            );
        }
    }
}

/// A name is a time, a bundle and, unless it was scheduled, the change that came next.
fn has_expired(name: &str, kept: &[String], keep: usize) -> bool {
    let read = |name: &str| {
        let parts: Vec<_> = name
            .strip_suffix(".db.age")?
            .split('-')
            .map(String::from)
            .collect();
        let taken = NaiveDateTime::parse_from_str(&parts[0], "%Y%m%dT%H%M%S%.3fZ").ok()?;
        Some((taken, parts.get(1)?.clone(), parts.get(3).cloned()))
    };
    let Some((taken, bundle, change)) = read(name) else {
        return false;
    };
    let alike: Vec<_> = kept
        .iter()
        .filter_map(|name| read(name))
        .filter(|it| it.1 == bundle && it.2.is_some() == change.is_some())
        .collect();
    let newer = || alike.iter().filter(|it| it.0 > taken);
    let is_middle_try =
        newer().any(|it| it.2 == change) && alike.iter().any(|it| it.0 < taken && it.2 == change);
    match change {
        None => newer().count() >= keep,
        Some(_) => {
            is_middle_try
                || (newer().count() >= keep && newer().any(|it| it.0 - taken > KEPT_BEFORE_CHANGES))
        }
    }
}
