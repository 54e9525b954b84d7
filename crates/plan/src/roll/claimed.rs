//! A claimed node's next move. All progress is read from the node and its mark, so a restart carries on.

use super::{DOWN_FOR_GOOD, await_recovery, downtime, installer};
use crate::config;
use crate::due::{Due, DueConfig};
use crate::facts::Facts;
use crate::guest::settings;
use kedge_model::*;

const MAX_ATTEMPTS: u32 = 3;

struct Turn<'a> {
    facts: &'a Facts<'a>,
    due: &'a Due<'a>,
    claim: &'a Claim,
    key: ChangeKey,
}

/// Also gives the gate. A node under way is finished, so only a new target has to pass it, and a claim that may be old.
pub fn advance(facts: &Facts, due: &Due, claim: &Claim, gate: &Gate) -> (Next, Option<Gate>) {
    let member = &due.member;
    let turn = Turn { facts, due, claim, key: (member.node_object(), Action::Roll) };
    let target = facts.target(due.node);
    if let Some(wait) = turn.in_flight().filter(|_| member.mark.halt.is_none()) {
        return (wait, None);
    }
    if member.mark.halt.is_none() && claim.target == target {
        let next = turn.proceed();
        let disturbs = |step: &Step| {
            matches!(step, Step::Cordon { .. } | Step::Evict { .. } | Step::Disrupt { .. } | Step::Reconfigure { .. })
        };
        if member.is_claim_current() {
            return (next, None);
        }
        return match &next {
            Next::Ready(step) if disturbs(step) => (downtime(facts, member).unwrap_or(next), Some(gate.clone())),
            _ => (next, None),
        };
    }
    // Git has changed, or a person has resumed. A healthy node goes back into service and queues afresh.
    if facts.ailment(member).is_none() && turn.installed().is_none() {
        return (turn.release(), None);
    }
    let patience = DOWN_FOR_GOOD.min(facts.cluster.policy.health_timeout);
    let is_recent = claim.attempt.as_ref().is_some_and(|attempt| facts.controls.elapsed(attempt.at) < patience);
    if due.rebooted && is_recent && member.mark.halt.is_none() {
        return (Blocker::Progress.because(format!("{} may yet come up", member.name())), None);
    }
    let mending = claim.mending
        || due.rebooted
        || member.mark.halt.is_some()
        || member.talos().is_none() && claim.attempt.is_some();
    let claim =
        Claim { from: claim.from.clone(), mending, installed: turn.installed().cloned(), ..member.new_claim(target) };
    let next = member.remark("take up the node again", |mark| {
        (mark.claim, mark.halt, mark.cloud_init) = (Some(claim), None, due.cloud_init.clone());
    });
    (next, Some(Gate { urgent: member.is_claim_current(), ..gate.clone() }))
}

impl Turn<'_> {
    /// What an install has left on disk for the next boot.
    fn installed(&self) -> Option<&Installed> {
        self.claim.installed.as_ref().filter(|_| !self.due.rebooted)
    }

    fn wait(&self, reason: String) -> Next {
        self.facts.wait_or_halt(&self.due.member, &self.key, &self.claim.target, reason)
    }

    fn halt(&self, reason: String) -> Next {
        self.due.member.remark("halt the rollout", |mark| {
            mark.halt = Some(self.facts.halting(&self.claim.target, reason));
            mark.claim = Some(Claim { installed: self.installed().cloned(), ..self.claim.clone() });
        })
    }

    /// The wait while the last attempt may still be taking effect.
    fn in_flight(&self) -> Option<Next> {
        let (facts, member, attempt) = (self.facts, &self.due.member, self.claim.attempt.as_ref()?);
        let is_young = facts.controls.elapsed(attempt.at) < facts.patience()
            || facts.controls.stepped_within(&self.key, facts.patience());
        let is_left_off =
            !member.is_powered() && attempt.act == Act::PowerCycle && member.ha.is_none_or(|ha| ha.state != "started");
        match member.talos() {
            None if is_left_off && !is_young => member.vm.map(|vm| Step::StartVm(vm.into()).into()),
            None => Some(self.wait(format!("{} has not come back", member.name()))),
            Some(_) if self.due.rebooted => None,
            Some(talos) if !["running", "booting"].contains(&&*talos.stage) => {
                Some(self.wait(format!("{} is {}", member.name(), talos.stage)))
            }
            Some(_) => is_young.then(|| Blocker::Progress.because("the last call is taking effect")),
        }
    }

    fn proceed(&self) -> Next {
        let (facts, due, member) = (self.facts, self.due, &self.due.member);
        if due.rebooted {
            let expected = self.claim.attempt.as_ref().and_then(|attempt| attempt.image.as_ref());
            if let Some((talos, expected)) = member.talos().zip(expected).filter(|_| due.image.is_some()) {
                return self.halt(format!("{} came back on Talos {}, not {expected}", member.name(), talos.image));
            }
            if let Some(ailment) = self.ailment() {
                return self.wait(ailment);
            }
        }
        let setback = facts.controls.setback(&self.key);
        if let Some(setback) = setback.filter(|setback| setback.kind == SetbackKind::Invalid) {
            return self.halt(setback.reason.clone());
        }
        let refusal = setback.filter(|setback| matches!(setback.kind, SetbackKind::Rejected | SetbackKind::CutOff));
        match (refusal.filter(|_| due.image.is_none()), self.next_act(), &due.config) {
            (Some(refusal), ..) => self.halt(refusal.reason.clone()),
            (_, Some(Act::Reboot | Act::PowerCycle), _) if let (Some(part), None) = (&due.before_reboot, refusal) => {
                self.reconfigure(part)
            }
            (_, Some(act), _) => self.disrupt(act, refusal.is_some()),
            (_, _, Some(config)) => self.reconfigure(config),
            _ if member.mark.unverified.is_some() => config::verify(facts, member, &self.key, &self.claim.target),
            _ => self.ailment().map_or_else(|| self.release(), |ailment| self.wait(ailment)),
        }
    }

    fn reconfigure(&self, config: &DueConfig) -> Next {
        let (facts, member) = (self.facts, &self.due.member);
        let wait = facts.unverified_peer(member).filter(|_| !config.is_inert && !facts.is_down(member));
        wait.unwrap_or_else(|| config::reconfigure(facts, member, config))
    }

    /// A node that has never joined may need others mended before it can.
    fn ailment(&self) -> Option<String> {
        self.facts.ailment(&self.due.member).filter(|_| self.due.member.counts() || self.due.member.talos().is_none())
    }

    fn next_act(&self) -> Option<Act> {
        let due = self.due;
        let install = due.wanted_image.as_ref().filter(|wanted| match self.installed() {
            Some(Installed::Image(installed)) => !installed.satisfies(wanted),
            Some(Installed::Uncertain) => true,
            None => due.image.is_some(),
        });
        match install {
            Some(image) if installer(self.facts, due, image).lifecycle => Some(Act::Install),
            Some(_) => Some(Act::Upgrade),
            None if due.needs_power_cycle() => Some(Act::PowerCycle),
            None => due.needs_reboot().then_some(Act::Reboot),
        }
    }

    /// With `config_waits`, the running Talos has refused the config, which is then left to the new one.
    fn disrupt(&self, act: Act, config_waits: bool) -> Next {
        let (facts, due, member) = (self.facts, self.due, &self.due.member);
        let tried = self.claim.attempt.as_ref().filter(|attempt| attempt.act == act).map_or(0, |attempt| attempt.count);
        if tried >= MAX_ATTEMPTS {
            let outcome = match act {
                Act::Install => "the new image was not installed on",
                _ if due.rebooted => "rebooting did not change",
                _ => "no reboot happened on",
            };
            let why =
                facts.controls.setback(&self.key).map(|setback| format!(": {}", setback.reason)).unwrap_or_default();
            return self.halt(format!("{outcome} {} in {tried} attempts{why}", member.name()));
        }
        if let Some(next) = self.sudden_ailment().or_else(|| facts.vacate(member, &self.key, &self.claim.target)) {
            return next;
        }
        let cycled = due.fit.filter(|_| act == Act::PowerCycle);
        let attempt = Attempt {
            act,
            count: tried + 1,
            at: facts.controls.now,
            boot_id: member.talos().map(|talos| talos.boot_id.clone()),
            image: due.image.clone(),
            cloud_init: cycled.map(|fit| settings::cloud_init_text(fit.guest)),
        };
        let with = |installed, attempt| {
            let claim = Some(Claim { installed, attempt, ..self.claim.clone() });
            Mark { claim, cloud_init: due.cloud_init.clone(), ..member.mark.clone() }
        };
        let installs = act == Act::Install;
        let installed = if installs { Some(Installed::Uncertain) } else { self.installed().cloned() };
        let set = cycled.map(|fit| fit.everything().set).unwrap_or_default();
        let edit = Edit { set, ..member.edit(|mark| *mark = with(installed, Some(attempt))) };
        let image = due.wanted_image.as_ref().filter(|_| installs || act == Act::Upgrade);
        Step::Disrupt {
            edit: Box::new(edit),
            act,
            clearance: facts.clearance(member),
            stage: due.config_for_reboot().filter(|_| !installs && !config_waits).cloned(),
            installer: image.map(|image| Installer {
                may_have_installed: (self.installed() == Some(&Installed::Uncertain)).then(|| image.version.clone()),
                ..installer(facts, due, image)
            }),
            done: image.filter(|_| installs).map(|image| Box::new(with(Some(Installed::Image(image.clone())), None))),
        }
        .into()
    }

    /// A node that was well when claimed may only seem down, as when a peer has cost etcd its quorum.
    fn sudden_ailment(&self) -> Option<Next> {
        let (facts, member) = (self.facts, &self.due.member);
        if self.claim.mending || !member.counts() || !facts.is_down(member) {
            return None;
        }
        let objection = facts.objection_to_losing(member).map(|why| Blocker::Health.because(why));
        objection.or_else(|| await_recovery(facts, self.due, &self.key))
    }

    fn release(&self) -> Next {
        let member = &self.due.member;
        let release =
            |mark: &mut Mark| (mark.claim, mark.halt, mark.cloud_init) = (None, None, self.due.cloud_init.clone());
        self.facts.uncordon(member).unwrap_or_else(|| member.remark("release the node", release))
    }
}
