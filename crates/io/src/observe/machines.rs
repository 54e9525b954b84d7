//! The Talos node in each VM, and the etcd that they make up.

use kedge_model::Stage;
use std::collections::BTreeMap;
use std::net::Ipv4Addr;
use std::sync::{Mutex, Weak};
use std::time::Duration;

use sha2::{Digest, Sha256};
use tokio::time::{Instant, timeout};

use crate::clients::Fault;
use crate::clients::talos::{self, Connection, Error, StoredConfig};
use kedge_base::problem::Problem;
use kedge_machineconfig::Config;
use kedge_model::{
    Etcd, Image, LiveConfig, LocalEtcd, Machine, MachineId, Mark, NodeSpec, Role, Seen, TalosState,
};

const SHORTEST_PROBE: Duration = Duration::from_millis(300);

/// What need not be read from a node, or parsed, again.
#[derive(Default)]
pub struct Cache {
    /// By the connection that it was read over.
    boot_id: Option<(Connection, String)>,
    /// By boot id.
    image: Option<(String, Image)>,
    /// By the hash of its bytes.
    config: Option<([u8; 32], LiveConfig)>,
    /// How long it last took to read.
    took: Duration,
    /// Lent for one pass.
    pub parsed: Weak<ParsedConfigs>,
}

/// The configs that one pass has parsed, by the hash of their bytes. Many nodes have the same.
#[derive(Default)]
pub struct ParsedConfigs(Mutex<BTreeMap<[u8; 32], Config>>);

impl ParsedConfigs {
    fn parse(&self, stored: &StoredConfig, node: Option<&NodeSpec>) -> Result<LiveConfig, Error> {
        let hash = Sha256::digest(&*stored.bytes).into();
        let mut known = self.0.lock().expect("no holder panics");
        if !known.contains_key(&hash) {
            let mut parsed = Config::parse(&stored.bytes)
                .map_err(|problem| Error::Unexpected(format!("its config: {problem}")))?;
            for other in known.values().take(1).chain(node.map(|node| &node.config)) {
                parsed = parsed.sharing_with(other);
            }
            known.insert(hash, parsed);
        }
        let digest = known[&hash].digest();
        let in_git = node.filter(|node| node.config_digest == digest);
        let parsed = in_git.map_or(&known[&hash], |node| &node.config).clone();
        Ok(LiveConfig { parsed, digest })
    }
}

pub async fn read(
    talos: &talos::TalosClient,
    address: Ipv4Addr,
    mark: &Mark,
    node: Option<&NodeSpec>,
    cache: &mut Cache,
) -> Machine {
    let is_untrusted = |error: &Error| matches!(error, Error::Transport(Fault::Untrusted(_)));
    let began = Instant::now();
    match configured(&talos.node(address), mark, node, cache).await {
        Ok(found) => {
            cache.took = began.elapsed();
            Machine::Configured(Box::new(found))
        }
        Err(error) if is_untrusted(&error) => match in_maintenance(talos, address).await {
            Ok(machine) => machine,
            // It may have taken its first config a moment ago, so it is foreign only if it is still
            // untrusted.
            Err(error) => match talos.node(address).boot_id().await {
                Err(again)
                    if is_untrusted(&again)
                        && !matches!(error, Error::Transport(Fault::Unreachable(_))) =>
                {
                    Machine::Foreign
                }
                _ => Machine::Unreachable(error.into()),
            },
        },
        // A node in maintenance mode may not have set its clock yet.
        Err(error @ Error::Transport(Fault::InvalidCertificate(_))) => {
            in_maintenance(talos, address)
                .await
                .unwrap_or_else(|_| Machine::Unreachable(error.into()))
        }
        Err(error) => Machine::Unreachable(error.into()),
    }
}

/// A node that is away takes seconds to show that it does not answer. This waits only about as long
/// as a new connection to it should take.
pub async fn is_silent(talos: &talos::TalosClient, address: Ipv4Addr, cache: &Cache) -> bool {
    let limit = SHORTEST_PROBE + cache.took * 6;
    let is_silent = timeout(limit, talos.node(address).boot_id()).await.is_err();
    if is_silent {
        talos.disconnect(address);
    }
    is_silent
}

async fn in_maintenance(talos: &talos::TalosClient, address: Ipv4Addr) -> Result<Machine, Error> {
    let node = talos.in_maintenance(address)?;
    match node.status().await?.0 {
        Stage::Maintenance => Ok(Machine::Maintenance {
            uuid: node.uuid().await?,
            version: node.version_resource().await?,
        }),
        stage => Ok(Machine::Unreachable(Problem::new(format!(
            "it is {stage}, and has no certificate of the cluster yet"
        )))),
    }
}

async fn configured(
    client: &talos::NodeClient<'_>,
    mark: &Mark,
    node: Option<&NodeSpec>,
    cache: &mut Cache,
) -> Result<TalosState, Error> {
    let read = || futures::future::try_join(client.status(), client.configs());
    let (boot_id, (status, configs)) = in_one_boot(client, cache, read).await?;
    let (stage, unmet) = status;
    let (active, persistent) = configs;
    let running = stage == Stage::Running;
    let pending_services = if stage == Stage::Booting {
        client.pending_services().await?
    } else {
        Vec::new()
    };
    let image = match cache.image.as_ref().filter(|(boot, _)| *boot == boot_id) {
        Some((_, image)) => image.clone(),
        None => Image {
            version: client.version().await?,
            schematic: client.schematic().await?,
        },
    };
    // Extensions are listed only some way into the boot.
    cache.image = running.then(|| (boot_id.clone(), image.clone()));
    let parsed = cache.parsed.upgrade().unwrap_or_default();
    let hash = Sha256::digest(&*active.bytes).into();
    let config = match cache.config.as_ref().filter(|(known, _)| *known == hash) {
        Some((_, config)) => config.clone(),
        None => parsed.parse(&active, node)?,
    };
    cache.config = Some((hash, config.clone()));
    let staged = persistent
        .filter(|stored| stored.bytes != active.bytes)
        .map(|stored| parsed.parse(&stored, node))
        .transpose()?;
    let staged = staged.filter(|staged| staged.digest != config.digest);
    let etcd = if mark.role == Role::ControlPlane {
        client.etcd(running).await
    } else {
        Seen::Absent
    };
    let restarts = if mark.unverified.is_some() {
        client.restarts(active.updated).await.into()
    } else {
        Seen::Absent
    };
    Ok(TalosState {
        boot_id,
        image,
        stage,
        unmet,
        pending_services,
        lacks_agent_port: false,
        config,
        staged,
        restarts,
        etcd,
    })
}

/// Gives the boot id with what `read` gives. A connection that is still open shows that the id is
/// the same.
async fn in_one_boot<T, F: Future<Output = Result<T, Error>>>(
    client: &talos::NodeClient<'_>,
    cache: &mut Cache,
    read: impl Fn() -> F,
) -> Result<(String, T), Error> {
    let is_current = |connection: &Connection| client.connection().as_ref() == Some(connection);
    if let Some((connection, boot_id)) = cache
        .boot_id
        .as_ref()
        .filter(|(connection, _)| is_current(connection))
    {
        let found = read().await?;
        if is_current(connection) {
            return Ok((boot_id.clone(), found));
        }
    }
    // First, so that nothing read before a reboot is taken for the state after it.
    let connection = client.connection();
    let boot_id = client.boot_id().await?;
    cache.boot_id = connection
        .filter(is_current)
        .map(|connection| (connection, boot_id.clone()));
    Ok((boot_id, read().await?))
}

/// The control planes to ask about the whole cluster: healthy voters, those that are being worked
/// on last.
pub fn voters<'a>(
    marks: impl Iterator<Item = &'a Mark>,
    machines: &BTreeMap<MachineId, Machine>,
) -> Vec<Ipv4Addr> {
    let votes = |machine: &Machine| {
        let Machine::Configured(talos) = machine else {
            return false;
        };
        matches!(
            talos.etcd,
            Seen::Known(LocalEtcd::Healthy { learner: false, .. })
        )
    };
    let mut marks: Vec<_> = marks
        .filter(|mark| machines.get(&mark.machine_id()).is_some_and(votes))
        .collect();
    marks.sort_by_key(|mark| mark.claim.is_some());
    marks.into_iter().filter_map(|mark| mark.ip).collect()
}

pub async fn etcd(talos: &talos::TalosClient, voters: &[Ipv4Addr]) -> Seen<Etcd> {
    let mut seen = Seen::Unknown(Problem::new("no control plane has a healthy etcd member"));
    for voter in voters {
        seen = talos.node(*voter).etcd_cluster().await.into();
        if seen.known().is_some() {
            break;
        }
    }
    seen
}
