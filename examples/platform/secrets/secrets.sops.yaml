proxmox:
    token: ENC[AES256_GCM,data:XlLASXCRr4xXTCmiiIrpKOjjxgQfDwo=,iv:nF2brXJo5njuIybxWaDw6AxMvnxABseBmFFgcbcuiSY=,tag:/RoYLq3T2oAtVANiG/K5fw==,type:str]
s3:
    id: ENC[AES256_GCM,data:GOBrj9pvZQ==,iv:35FEW+ap/u1DmFQgCda1GN2ZMdCEfDJM+ZcfcIm0nYc=,tag:i9QtumvJxJh5dPoYKqYMDQ==,type:str]
    key: ENC[AES256_GCM,data:5yKXGmut5w==,iv:8AQs4C5AYDrAl1Gy4rmlcOW5+gCh/Kp2kTOVEfpeLm0=,tag:ipsGjF9tHeJd0FUnsSfRCw==,type:str]
    rpc: ENC[AES256_GCM,data:ci6gAJjDvA==,iv:2hfSd4AXWESBmMXes2qhKnVjj1LSv/n+CXahn2IT7rs=,tag:lc4WJDj9xsGeqESVvoOuXQ==,type:str]
sops:
    age:
        - enc: |
            -----BEGIN AGE ENCRYPTED FILE-----
            YWdlLWVuY3J5cHRpb24ub3JnL3YxCi0+IFgyNTUxOSBKOVgzemFObllWZ2IxblpC
            KzRVRFlBYjFSc3VVTDhPb3puYk5wNW1QZFhzCno1bThjY01VRHQxUjNiazdPU0Zo
            RHdkUG5SbW5DUnh1bUZkalNqd2ErWjQKLS0tIEovS0hNdEtCUm5BMU5OTnNqVnhk
            TndPMjlFZkliVmgrbk1UMkw0YnU3bDgKZOB6i11jboLjKPSTAgHmBHNH49F8isgh
            KFrqeIehpCxVXnkNh2HYVP0L2LlA6obH05v79ACXBIDm2GOkKr1+8w==
            -----END AGE ENCRYPTED FILE-----
          recipient: age1num48swewgrlhzvn4mwe0plrd5gv6n9ks6nu2lhkmr5gtplucvhq2lk5xt
    lastmodified: "2026-12-31T03:47:05Z"
    mac: ENC[AES256_GCM,data:KGBvOJ59WDnhjkssyUiRmOCIvC6Y5ZAq4PbxfId76WZ5UtZzZVSRXYSKNgJYCdCSOORBrCWSFViQVihgjQCKMjBgPXsR9ATjcXz3bMMTFHViA76NbFWq5MkQgHoksOQmL40TwxJ/lMGD2Bq/HuXS/hrzuno6/465I/ue927ZSyI=,iv:M4CZtUWw6AF1DXzd8NfSk/JgIueKf1jhLYSRcB2mjxc=,tag:XVzZOX94Q+KgCFkl9rG1zQ==,type:str]
    unencrypted_suffix: _unencrypted
    version: 3.13.1
