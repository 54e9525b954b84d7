//! The real programs of one cluster. They trust only throwaway keys, so none of the cluster's own
//! reaches a file.

use std::error::Error;
use std::fs::{self, File};
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use rcgen::{CertificateParams, KeyPair};
use serde_json::json;
use tempfile::TempDir;
use tokio::process::{Child, Command};
use tokio::time::{sleep, timeout};

use super::{POLL, Upstream};
use crate::Kube;
use kedge_base::problem::Problem;
use kedge_sys::child_process::supervised;

type Failure = Box<dyn Error + Send + Sync>;

const STARTUP: Duration = Duration::from_secs(120);

/// They end when this is dropped.
pub struct Programs {
    children: Vec<(&'static str, Child)>,
    directory: TempDir,
}

pub async fn check() -> Result<(), Problem> {
    for name in Kube::REAL_PROGRAMS {
        Command::new(name)
            .arg("--version")
            .output()
            .await
            .map_err(|error| {
                Problem::new(format!("cannot run {name}: {error}"))
                    .hint("put it on PATH, or use `--kube embedded`")
            })?;
    }
    Ok(())
}

impl Programs {
    pub async fn start(
        address: Ipv4Addr,
        etcd_cluster: u64,
        snapshot: Option<Arc<[u8]>>,
    ) -> Result<(Self, Upstream), Failure> {
        let directory = tempfile::Builder::new()
            .prefix("kedge-sim-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir()?;
        let mut programs = Self {
            children: Vec::new(),
            directory,
        };
        let [clients, peers, api] = free_ports(address)?;
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
        let mut params = CertificateParams::new([address.to_string()])?;
        params.not_after = time::OffsetDateTime::now_utc() + time::Duration::days(365);
        let certificate = params.self_signed(&key)?;
        let token = hex::encode(rand::random::<[u8; 16]>());
        let kubeconfig = json!({
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "sim", "cluster": {"server": format!("https://{api}"), "certificate-authority": "server.crt"}}],
            "users": [{"name": "sim", "user": {"token": token}}],
            "contexts": [{"name": "sim", "context": {"cluster": "sim", "user": "sim"}}],
            "current-context": "sim",
        });
        for (name, text) in [
            ("server.crt", certificate.pem()),
            ("server.key", key.serialize_pem()),
            ("tokens", format!("{token},admin,admin,system:masters\n")),
            ("kubeconfig", kubeconfig.to_string()),
        ] {
            fs::write(programs.directory.path().join(name), text)?;
        }
        if let Some(snapshot) = snapshot {
            programs.restore(&snapshot, peers).await?;
        }
        programs.spawn(
            "etcd",
            &format!(
                "--data-dir=etcd --unsafe-no-fsync --initial-cluster=default=http://{peers} \
                --listen-client-urls=http://{clients} --advertise-client-urls=http://{clients} \
                --listen-peer-urls=http://{peers} --initial-advertise-peer-urls=http://{peers}"
            ),
        )?;
        // Only a node controller would lift the taint that TaintNodesByCondition gives a new node.
        programs.spawn(
            "kube-apiserver",
            &format!(
                "--etcd-servers=http://{clients} --bind-address={address} --advertise-address={address} \
                --secure-port={port} --endpoint-reconciler-type=none --service-cluster-ip-range=127.0.96.0/24 \
                --tls-cert-file=server.crt --tls-private-key-file=server.key --token-auth-file=tokens \
                --authorization-mode=RBAC --service-account-issuer=https://{api} \
                --service-account-key-file=server.crt --service-account-signing-key-file=server.key \
                --allow-privileged --disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
                port = api.port()
            ),
        )?;
        let upstream = Upstream::new(
            etcd_cluster,
            (api, clients),
            certificate.der().clone(),
            token,
        )?;
        timeout(STARTUP, programs.until_ready(&upstream))
            .await
            .map_err(|_| "kube-apiserver did not become ready")??;
        programs.spawn(
            "kube-controller-manager",
            "--kubeconfig=kubeconfig --leader-elect=false --secure-port=0 --kube-api-qps=200 --kube-api-burst=200 \
            --controllers=disruption,deployment,replicaset,daemonset,statefulset,job,garbagecollector,namespace",
        )?;
        Ok((programs, upstream))
    }

    /// etcd 3.5 moved that command to etcdutl.
    async fn restore(&self, snapshot: &[u8], peers: SocketAddr) -> Result<(), Failure> {
        fs::write(self.directory.path().join("snapshot.db"), snapshot)?;
        let arguments = format!(
            "snapshot restore snapshot.db --data-dir=etcd --initial-cluster=default=http://{peers} \
            --initial-advertise-peer-urls=http://{peers}"
        );
        let run = async |name| {
            Command::new(name)
                .kill_on_drop(true)
                .args(arguments.split_whitespace())
                .current_dir(self.directory.path())
                .output()
                .await
        };
        let output = match run("etcdutl").await {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => run("etcdctl").await?,
            output => output?,
        };
        if output.status.success() {
            return Ok(());
        }
        Err(String::from_utf8_lossy(&output.stderr).into())
    }

    fn spawn(&mut self, name: &'static str, arguments: &str) -> Result<(), Failure> {
        let log = File::create(self.directory.path().join(format!("{name}.log")))?;
        let mut command = supervised(name);
        command
            .args(arguments.split_whitespace())
            .current_dir(self.directory.path())
            .stdout(Stdio::null())
            .stderr(log);
        self.children.push((name, command.spawn()?));
        Ok(())
    }

    async fn until_ready(&mut self, upstream: &Upstream) -> Result<(), Failure> {
        while !upstream.is_ready().await {
            for (name, child) in &mut self.children {
                if let Some(status) = child.try_wait()? {
                    let log =
                        fs::read_to_string(self.directory.path().join(format!("{name}.log")))?;
                    return Err(format!(
                        "{name} ended with {status}: {}",
                        log.lines().last().unwrap_or_default()
                    )
                    .into());
                }
            }
            sleep(POLL).await;
        }
        Ok(())
    }
}

fn free_ports(address: Ipv4Addr) -> std::io::Result<[SocketAddr; 3]> {
    let [a, b, c] = [(); 3].map(|()| TcpListener::bind((address, 0)));
    let held = [a?, b?, c?];
    Ok([
        held[0].local_addr()?,
        held[1].local_addr()?,
        held[2].local_addr()?,
    ])
}
