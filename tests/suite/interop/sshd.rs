//! A real sshd on loopback, with the keys `host` and `authorized` of a folder.

use std::net::{Shutdown, TcpListener, TcpStream};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::Stdio;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::support::programs::{Run, program};

const SSHD: &str = "/usr/sbin/sshd";

pub struct Sshd {
    pub port: u16,
    connections: Arc<Mutex<Vec<TcpStream>>>,
    gate: Arc<Mutex<()>>,
}

impl Sshd {
    /// Starts one for each connection, as inetd does, so that none outlives the test.
    pub fn start(folder: &Path, more_config: &str) -> Self {
        let (root, file) = (folder.display(), folder.join("sshd_config"));
        let config = format!(
            "HostKey {root}/host\nAuthorizedKeysFile {root}/authorized\nStrictModes no\nUsePAM no\nPermitUserRC no\n\
             AuthenticationMethods publickey\nSetEnv HOME={root}\n{more_config}"
        );
        std::fs::write(&file, config).unwrap();
        // Run as root, this also says if /run/sshd is missing.
        program(SSHD, folder).arg("-tf").arg(&file).succeed();
        let (listener, folder) = (TcpListener::bind("127.0.0.1:0").unwrap(), folder.to_owned());
        let port = listener.local_addr().unwrap().port();
        let sshd = Self {
            port,
            connections: Arc::default(),
            gate: Arc::default(),
        };
        let (connections, gate) = (sshd.connections.clone(), sshd.gate.clone());
        std::thread::spawn(move || {
            for socket in listener.incoming().map_while(Result::ok) {
                let [input, output, kept] = [(); 3].map(|()| socket.try_clone().unwrap());
                connections.lock().unwrap().push(kept);
                drop(gate.lock());
                let mut sshd = program(SSHD, &folder);
                sshd.arg("-ief")
                    .arg(&file)
                    .stdin(OwnedFd::from(input))
                    .stdout(OwnedFd::from(output))
                    .stderr(Stdio::null());
                std::thread::spawn(move || {
                    sshd.status().and_then(|_| socket.shutdown(Shutdown::Both))
                });
            }
        });
        sshd
    }

    pub fn logins(&self) -> usize {
        self.connections.lock().unwrap().len()
    }

    /// The next login is counted, but gets no answer until the guard is dropped.
    pub fn stall(&self) -> MutexGuard<'_, ()> {
        self.gate.lock().unwrap()
    }

    pub fn cut(&self) {
        self.connections
            .lock()
            .unwrap()
            .iter()
            .for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }
}

impl Drop for Sshd {
    fn drop(&mut self) {
        self.cut();
    }
}
