//! `kedge init`

use std::io::IsTerminal;
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use clap::Args;
use ipnet::Ipv4Net;
use secrecy::{ExposeSecret, SecretString};

use super::prompts::{Prompts, typed_path};
use super::{Global, Outcome, draft, secret};
use crate::onboard::init::{self, Cluster, Proxmox, Site};
use crate::source;
use kedge_base::problem::Problem;
use kedge_model::Version;
use kedge_sops::Keys;
use kedge_spec::{Label, TOKEN_FORM};
use kedge_sys::clock::Clock;

#[derive(Args)]
pub struct Arguments {
    /// The site's name, which goes into kedge's marks [default: home]
    #[arg(long, value_name = "NAME")]
    site: Option<String>,
    /// A Proxmox host; may be repeated
    #[arg(long, value_name = "URL")]
    endpoint: Vec<String>,
    /// A file with the API token, as user@realm!name=value [default: standard input, or a hidden prompt]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,
    /// A copy of /etc/pve/pve-root-ca.pem [default: the system's roots]
    #[arg(long, value_name = "FILE")]
    ca: Option<PathBuf>,
    /// In place of --ca: the SHA-256 of a host's certificate; may be repeated
    #[arg(long, value_name = "HEX", conflicts_with = "ca")]
    fingerprint: Vec<String>,
    /// An Image Factory other than the public one
    #[arg(long, value_name = "URL")]
    image_factory: Option<String>,
    /// Stop at kedge.yaml and the token, as `kedge adopt` needs
    #[arg(long, conflicts_with = "ClusterArguments")]
    no_cluster: bool,
    #[command(flatten)]
    cluster: ClusterArguments,
}

#[derive(Args)]
struct ClusterArguments {
    /// The cluster's name [default: main]
    #[arg(long, value_name = "NAME")]
    cluster: Option<String>,
    /// The nodes' network, as in 192.0.2.0/24
    #[arg(long, value_name = "PREFIX")]
    subnet: Option<String>,
    /// Its gateway [default: its first address]
    #[arg(long, value_name = "ADDRESS")]
    gateway: Option<String>,
    /// The Kubernetes API's address; the nodes take those after it [default: the tenth]
    #[arg(long, value_name = "ADDRESS")]
    vip: Option<String>,
    /// The bridge or VNet of that network [default: vmbr0]
    #[arg(long, value_name = "NAME")]
    bridge: Option<String>,
    /// The storage for the nodes' disks [default: local-lvm]
    #[arg(long, value_name = "NAME")]
    storage: Option<String>,
    /// How many control planes [default: 3]
    #[arg(long, value_name = "N")]
    control_planes: Option<String>,
    /// How many workers [default: 2]
    #[arg(long, value_name = "N")]
    workers: Option<String>,
    /// Put the VMs under Proxmox HA, which needs shared storage
    #[arg(long)]
    ha: bool,
    /// The Talos version
    #[arg(long, value_name = "VERSION", default_value = init::TALOS)]
    talos: Version,
    /// The Kubernetes version
    #[arg(long, value_name = "VERSION", default_value = init::KUBERNETES)]
    kubernetes: Version,
    /// Where Cilium's chart comes from
    #[arg(long, value_name = "URL", default_value = init::CILIUM_REPOSITORY)]
    cilium_repository: String,
}

pub fn run(arguments: Arguments, global: &Global) -> Outcome {
    let directory = &global.directory;
    let cannot =
        |error| Problem::new(format!("cannot be made: {error}")).in_file(directory.display());
    std::fs::create_dir_all(directory).map_err(cannot)?;
    let tree = source::working_tree(directory)?;
    if kedge_spec::is_site(&tree) {
        return Err(Problem::new(
            "there is a kedge.yaml here already, and kedge overwrites nothing",
        )
        .into());
    }
    let is_in_site = |file: &&PathBuf| {
        file.canonicalize()
            .ok()
            .zip(directory.canonicalize().ok())
            .is_some_and(|(file, site)| file.starts_with(site))
    };
    let exposed = arguments
        .token_file
        .as_ref()
        .filter(is_in_site)
        .map(|file| {
            Problem::new("holds the token as plain text")
                .in_file(file.display())
                .hint("delete it before you commit")
        });
    let site = site(
        &Prompts {
            is_interactive: std::io::stdin().is_terminal() && !global.json,
        },
        arguments,
    )?;
    let place = source::place_for_first_key()?;
    let new_key = place.as_ref().map(|_| kedge_sops::generate_key().0);
    let keys = new_key
        .as_ref()
        .map_or_else(source::find_keys, |key| Keys::parse(key.expose_secret()))?;
    let mut finished = draft::finish(
        init::draft(&site, &tree, Clock::System.now())?,
        &tree,
        &keys,
        global,
    )?;
    if let Some((place, key)) = place.zip(new_key) {
        source::store_key(&place, &key)?;
        let note = Problem::new(format!("made an age key at {}", place.display()));
        finished
            .notes
            .push(note.hint("keep a copy elsewhere: nothing else opens the site's secrets"));
    }
    finished.notes.extend(exposed);
    source::ensure_repository(directory)?;
    let next = if site.cluster.is_some() {
        "run `kedge doctor`, then `kedge apply`"
    } else {
        "run `kedge doctor`, then `kedge adopt`"
    };
    draft::write(finished, next, global)
}

fn site(prompts: &Prompts, arguments: Arguments) -> Result<Site, Problem> {
    let Arguments {
        site,
        endpoint,
        token_file,
        ca,
        fingerprint,
        image_factory,
        no_cluster,
        cluster: given,
    } = arguments;
    let name = prompts.ask(
        site,
        "--site",
        "A name for this site",
        Some(init::SITE),
        label,
    )?;
    let has_proxmox =
        !no_cluster || token_file.is_some() || ca.is_some() || !fingerprint.is_empty();
    let typed = (!endpoint.is_empty()).then(|| endpoint.join(" "));
    let none = (!has_proxmox).then_some("");
    let endpoints = prompts.ask(
        typed,
        "--endpoint",
        "Proxmox hosts, such as pve1.lab.example",
        none,
        endpoints,
    )?;
    let mut proxmox = None;
    if !endpoints.is_empty() {
        let token = ask_token(prompts, token_file.as_deref())?;
        let ca = match ca {
            Some(file) => Some(authority(&file)?),
            None if !fingerprint.is_empty() => None,
            None => ask_authority(prompts)?,
        };
        proxmox = Some(Proxmox {
            endpoints,
            token,
            ca,
            fingerprints: fingerprint,
        });
    }
    let cluster = if no_cluster {
        None
    } else {
        Some(cluster(prompts, given)?)
    };
    Ok(Site {
        name,
        image_factory,
        proxmox,
        cluster,
    })
}

fn ask_token(prompts: &Prompts, file: Option<&Path>) -> Result<SecretString, Problem> {
    match file {
        Some(file) => token(source::read_secret(file)?.expose_secret())
            .map_err(|it| it.in_file(file.display())),
        None => prompts.retry(|| {
            token(secret::read_value(&format!("the API token, as {TOKEN_FORM}"))?.text())
        }),
    }
}

fn ask_authority(prompts: &Prompts) -> Result<Option<String>, Problem> {
    let question = "A copy of /etc/pve/pve-root-ca.pem (nothing for the system's roots)";
    prompts.ask(None, "--ca", question, Some(""), |typed| {
        if typed.is_empty() {
            Ok(None)
        } else {
            authority(&typed_path(typed)).map(Some)
        }
    })
}

fn cluster(prompts: &Prompts, given: ClusterArguments) -> Result<Cluster, Problem> {
    let name = prompts.ask(
        given.cluster,
        "--cluster",
        "A name for the cluster",
        Some("main"),
        label,
    )?;
    let subnet = prompts.ask(
        given.subnet,
        "--subnet",
        "The nodes' network, such as 192.0.2.0/24",
        None,
        subnet,
    )?;
    let host = |typed: &str| host_address(typed, subnet);
    // In a subnet with no tenth address, the second.
    let [first, second, tenth] =
        [0, 1, 9].map(|index| subnet.hosts().nth(index).map(|address| address.to_string()));
    let vip = "A free address for Kubernetes; the nodes take the next";
    Ok(Cluster {
        name,
        subnet,
        gateway: prompts.ask(
            given.gateway,
            "--gateway",
            "Its gateway",
            first.as_deref(),
            host,
        )?,
        vip: prompts.ask(given.vip, "--vip", vip, tenth.or(second).as_deref(), host)?,
        bridge: prompts.ask(
            given.bridge,
            "--bridge",
            "Its bridge or VNet",
            Some("vmbr0"),
            word,
        )?,
        storage: prompts.ask(
            given.storage,
            "--storage",
            "The storage for the disks",
            Some("local-lvm"),
            word,
        )?,
        control_planes: prompts.ask(
            given.control_planes,
            "--control-planes",
            "Control planes",
            Some("3"),
            count,
        )?,
        workers: prompts.ask(given.workers, "--workers", "Workers", Some("2"), count)?,
        has_ha: given.ha,
        talos: given.talos,
        kubernetes: given.kubernetes,
        cilium_repository: given.cilium_repository,
    })
}

fn label(typed: &str) -> Result<String, Problem> {
    Label::try_from(typed.to_owned())
        .map(|label| label.0)
        .map_err(Problem::new)
}

fn endpoints(typed: &str) -> Result<Vec<String>, Problem> {
    let checked = |host: &str| {
        let wrong = || {
            Problem::new(
                "expected host names or HTTPS addresses, such as https://pve1.lab.example:8006",
            )
        };
        kedge_spec::endpoint(host)
            .map(|_| host.to_owned())
            .ok_or_else(wrong)
    };
    typed
        .split([' ', ','])
        .filter(|host| !host.is_empty())
        .map(checked)
        .collect()
}

fn token(typed: &str) -> Result<SecretString, Problem> {
    kedge_spec::bare_token(typed)
        .map(Into::into)
        .ok_or_else(|| Problem::new(format!("expected a token as {TOKEN_FORM}")))
}

fn authority(file: &Path) -> Result<String, Problem> {
    let pem = source::read_text(file)?;
    kedge_spec::check_authority(&pem)
        .map(|()| pem.to_string())
        .map_err(|problem| problem.in_file(file.display()))
}

fn subnet(typed: &str) -> Result<Ipv4Net, Problem> {
    match typed.parse::<Ipv4Net>() {
        Ok(subnet) => Ok(subnet.trunc()),
        Err(_) => Err(Problem::new(
            "expected an IPv4 network with its prefix length, such as 192.0.2.0/24",
        )),
    }
}

fn host_address(typed: &str, subnet: Ipv4Net) -> Result<Ipv4Addr, Problem> {
    match typed.parse() {
        Ok(address) if subnet.network() < address && address < subnet.broadcast() => Ok(address),
        _ => Err(Problem::new(format!("expected a host address of {subnet}"))),
    }
}

fn count(typed: &str) -> Result<u8, Problem> {
    typed
        .parse()
        .map_err(|_| Problem::new("expected a whole number up to 255"))
}

fn word(typed: &str) -> Result<String, Problem> {
    Ok(typed.to_owned())
}
