//! A claimed node's next move. All progress is read from the node and its mark, so a restart carries on.

use super::{DOWN_FOR_GOOD, await_recovery, downtime, installer};
use crate::config;
use crate::diff::{ConfigDiff, NodeDiff};
use crate::guest::settings;
use crate::view::ClusterView;
use kedge_model::*;

const MAX_ATTEMPTS: u32 = 3;

struct Turn<'a> {
    view: &'a ClusterView<'a>,
    diff: &'a NodeDiff<'a>,
    claim: &'a Claim,
    key: ChangeKey,
}

/// Also gives the gate. A node under way is finished, so only a new target has to pass it, and a claim that may be old.
pub fn advance(view: &ClusterView, diff: &NodeDiff, claim: &Claim, approval: &Approval) -> (Next, Option<Approval>) {
    let member = &diff.member;
    let turn = Turn { view, diff, claim, key: (member.node_object(), Action::Roll) };
    let target = view.target(diff.node);
    if let Some(wait) = turn.in_flight().filter(|_| member.mark.halt.is_none()) {
        return (wait, None);
    }
    if member.mark.halt.is_none() && claim.target == target {
        let next = turn.proceed();
        let disturbs = |step: &Step| {
            matches!(step, Step::Cordon { .. } | Step::Evict { .. } | Step::Restart { .. } | Step::Reconfigure { .. })
        };
        if member.is_claim_current() {
            return (next, None);
        }
        return match &next {
            Next::Ready(step) if disturbs(step) => (downtime(view, member).unwrap_or(next), Some(approval.clone())),
            _ => (next, None),
        };
    }
    // Git has changed, or a person has resumed. A healthy node goes back into service and queues afresh.
    if view.unhealthy_reason(member).is_none() && turn.installed().is_none() {
        return (turn.release(), None);
    }
    let ack_timeout = DOWN_FOR_GOOD.min(view.cluster.policy.health_timeout);
    let is_recent = claim.attempt.as_ref().is_some_and(|attempt| view.context.elapsed(attempt.at) < ack_timeout);
    if diff.rebooted && is_recent && member.mark.halt.is_none() {
        return (Blocker::Progress.because(format!("{} may yet come up", member.name())), None);
    }
    let repairing = claim.repairing
        || diff.rebooted
        || member.mark.halt.is_some()
        || member.talos().is_none() && claim.attempt.is_some();
    let claim =
        Claim { from: claim.from.clone(), repairing, installed: turn.installed().cloned(), ..member.new_claim(target) };
    let next = member.update_mark("retry with the new target", |mark| {
        (mark.claim, mark.halt, mark.cloud_init) = (Some(claim), None, diff.cloud_init.clone());
    });
    (next, Some(Approval { skips_window: member.is_claim_current(), ..approval.clone() }))
}

impl Turn<'_> {
    /// What an install has left on disk for the next boot.
    fn installed(&self) -> Option<&Installed> {
        self.claim.installed.as_ref().filter(|_| !self.diff.rebooted)
    }

    fn wait(&self, reason: String) -> Next {
        self.view.wait_or_halt(&self.diff.member, &self.key, &self.claim.target, reason)
    }

    fn halt(&self, reason: String) -> Next {
        self.diff.member.update_mark("halt the rollout", |mark| {
            mark.halt = Some(self.view.halting(&self.claim.target, reason));
            mark.claim = Some(Claim { installed: self.installed().cloned(), ..self.claim.clone() });
        })
    }

    /// The wait while the last attempt may still be taking effect.
    fn in_flight(&self) -> Option<Next> {
        let (view, member, attempt) = (self.view, &self.diff.member, self.claim.attempt.as_ref()?);
        let is_young = view.context.elapsed(attempt.at) < view.ack_timeout()
            || view.context.stepped_within(&self.key, view.ack_timeout());
        let is_left_off = !member.is_powered()
            && attempt.kind == RestartKind::PowerCycle
            && member.ha.is_none_or(|ha| ha.state != HaState::Started);
        match member.talos() {
            None if is_left_off && !is_young => member.vm.map(|vm| Step::StartVm(vm.into()).into()),
            None => Some(self.wait(format!("{} has not come back", member.name()))),
            Some(_) if self.diff.rebooted => None,
            Some(talos) if !talos.stage.is_running_or_booting() => {
                Some(self.wait(format!("{} is {}", member.name(), talos.stage)))
            }
            Some(_) => is_young.then(|| Blocker::Progress.because("the last call is taking effect")),
        }
    }

    fn proceed(&self) -> Next {
        let (view, diff, member) = (self.view, self.diff, &self.diff.member);
        if diff.rebooted {
            let expected = self.claim.attempt.as_ref().and_then(|attempt| attempt.image.as_ref());
            if let Some((talos, expected)) = member.talos().zip(expected).filter(|_| diff.image.is_some()) {
                return self.halt(format!("{} came back on Talos {}, not {expected}", member.name(), talos.image));
            }
            if let Some(unhealthy_reason) = self.unhealthy_reason() {
                return self.wait(unhealthy_reason);
            }
        }
        let step_error = view.context.step_error(&self.key);
        if let Some(step_error) = step_error.filter(|step_error| step_error.kind == StepErrorKind::Invalid) {
            return self.halt(step_error.reason.clone());
        }
        let refusal = step_error
            .filter(|step_error| matches!(step_error.kind, StepErrorKind::Rejected | StepErrorKind::LostContact));
        match (refusal.filter(|_| diff.image.is_none()), self.next_act(), &diff.config) {
            (Some(refusal), ..) => self.halt(refusal.reason.clone()),
            (_, Some(RestartKind::Reboot | RestartKind::PowerCycle), _)
                if let (Some(part), None) = (&diff.before_reboot, refusal) =>
            {
                self.reconfigure(part)
            }
            (_, Some(act), _) => self.disrupt(act, refusal.is_some()),
            (_, _, Some(config)) => self.reconfigure(config),
            _ if member.mark.unverified.is_some() => config::verify(view, member, &self.key, &self.claim.target),
            _ => self.unhealthy_reason().map_or_else(|| self.release(), |unhealthy_reason| self.wait(unhealthy_reason)),
        }
    }

    fn reconfigure(&self, config: &ConfigDiff) -> Next {
        let (view, member) = (self.view, &self.diff.member);
        let wait = view.unverified_peer(member).filter(|_| !config.is_inert && !view.is_down(member));
        wait.unwrap_or_else(|| config::reconfigure(view, member, config))
    }

    /// A node that has never joined may need others fixed before it can.
    fn unhealthy_reason(&self) -> Option<String> {
        self.view
            .unhealthy_reason(&self.diff.member)
            .filter(|_| self.diff.member.has_joined() || self.diff.member.talos().is_none())
    }

    fn next_act(&self) -> Option<RestartKind> {
        let diff = self.diff;
        let install = diff.wanted_image.as_ref().filter(|wanted| match self.installed() {
            Some(Installed::Image(installed)) => !installed.satisfies(wanted),
            Some(Installed::Uncertain) => true,
            None => diff.image.is_some(),
        });
        match install {
            Some(image) if installer(self.view, diff, image).lifecycle => Some(RestartKind::Install),
            Some(_) => Some(RestartKind::Upgrade),
            None if diff.needs_power_cycle() => Some(RestartKind::PowerCycle),
            None => diff.needs_reboot().then_some(RestartKind::Reboot),
        }
    }

    /// With `config_waits`, the running Talos has refused the config, which is then left to the new one.
    fn disrupt(&self, act: RestartKind, config_waits: bool) -> Next {
        let (view, diff, member) = (self.view, self.diff, &self.diff.member);
        let tried =
            self.claim.attempt.as_ref().filter(|attempt| attempt.kind == act).map_or(0, |attempt| attempt.count);
        if tried >= MAX_ATTEMPTS {
            let outcome = match act {
                RestartKind::Install => "the new image was not installed on",
                _ if diff.rebooted => "rebooting did not change",
                _ => "no reboot happened on",
            };
            let why = view
                .context
                .step_error(&self.key)
                .map(|step_error| format!(": {}", step_error.reason))
                .unwrap_or_default();
            return self.halt(format!("{outcome} {} in {tried} attempts{why}", member.name()));
        }
        if let Some(next) = self.sudden_ailment().or_else(|| view.vacate(member, &self.key, &self.claim.target)) {
            return next;
        }
        let cycled = diff.vm_diff.filter(|_| act == RestartKind::PowerCycle);
        let attempt = Attempt {
            kind: act,
            count: tried + 1,
            at: view.context.now,
            boot_id: member.talos().map(|talos| talos.boot_id.clone()),
            image: diff.image.clone(),
            cloud_init: cycled.map(|vm_diff| settings::cloud_init_text(vm_diff.guest)),
        };
        let with = |installed, attempt| {
            let claim = Some(Claim { installed, attempt, ..self.claim.clone() });
            Mark { claim, cloud_init: diff.cloud_init.clone(), ..member.mark.clone() }
        };
        let installs = act == RestartKind::Install;
        let installed = if installs { Some(Installed::Uncertain) } else { self.installed().cloned() };
        let set = cycled.map(|vm_diff| vm_diff.everything().set).unwrap_or_default();
        let edit = Edit { set, ..member.edit(|mark| *mark = with(installed, Some(attempt))) };
        let image = diff.wanted_image.as_ref().filter(|_| installs || act == RestartKind::Upgrade);
        Step::Restart {
            edit: Box::new(edit),
            act,
            preconditions: view.preconditions(member),
            stage: diff.config_for_reboot().filter(|_| !installs && !config_waits).cloned(),
            installer: image.map(|image| Installer {
                may_have_installed: (self.installed() == Some(&Installed::Uncertain)).then(|| image.version.clone()),
                ..installer(view, diff, image)
            }),
            done: image.filter(|_| installs).map(|image| Box::new(with(Some(Installed::Image(image.clone())), None))),
        }
        .into()
    }

    /// A node that was well when claimed may only seem down, as when a peer has cost etcd its quorum.
    fn sudden_ailment(&self) -> Option<Next> {
        let (view, member) = (self.view, &self.diff.member);
        if self.claim.repairing || !member.has_joined() || !view.is_down(member) {
            return None;
        }
        let objection = view.objection_to_losing(member).map(|why| Blocker::Health.because(why));
        objection.or_else(|| await_recovery(view, self.diff, &self.key))
    }

    fn release(&self) -> Next {
        let member = &self.diff.member;
        let release =
            |mark: &mut Mark| (mark.claim, mark.halt, mark.cloud_init) = (None, None, self.diff.cloud_init.clone());
        self.view.uncordon(member).unwrap_or_else(|| member.update_mark("remove the claim", release))
    }
}
