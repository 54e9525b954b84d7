proxmox:
    token: ENC[AES256_GCM,data:8y4PDGR7TNWRDPeRtvGMzJfyOHrbG1UPKjbv99qN6p70cI3Dka864WJ2x+FOZx3S4nYDrw==,iv:JouRbIc7eOnk2rS8cVkzVrIyKfP6Nlw2CcHgPMm4TUQ=,tag:V7CbVPsgA8SBhqNboPT9wQ==,type:str]
argocd:
    gitToken: ENC[AES256_GCM,data:OZ/pTIHrGQ==,iv:suT2V8UEXSCu0d9m7wBQ9Jp2evW+lKLbomaA3idzqv8=,tag:708/GdSxMplWzg8V84VNoQ==,type:str]
sops:
    age:
        - enc: |
            -----BEGIN AGE ENCRYPTED FILE-----
            YWdlLWVuY3J5cHRpb24ub3JnL3YxCi0+IFgyNTUxOSArRnNyUGVua3NXT21oR1hm
            Mk8yc01zZHFySHRqR3BYdkh0REc4SDBYcHlZClFiMy9sVzB4MzFwRytGbEhOYjVB
            WHBMM0Fsei9QZWxLZ2I0YktxUVZ1YUkKLT4gWzt+fWp0Li1ncmVhc2UgLTNnLApK
            akxXdHNSOHFXU3d3UE9IS0JZVnM1bEgvcXJoUGFISkd0dG5NVm9tODBPTVpMS2c2
            MS9TNm9vU2ZMbkxKcHJJCnBCaFE4R3RvSTRqNUJoV2dRRWJVamQ4eWk0RlUwRHcz
            ZWxNSFpyTis4eWsKLS0tIE5uZDc4Zk5WelVUSEZjQVAwREdjekVzV2FQTmRTSkNG
            RW1XaG9IVnI5eWcKMZpLMOROgpG6Jp9O+8vCOeWhv7haQKua3cA1Xmwl7/q0gfeH
            7vF9L+sqhF7yYqAK5dF5Ldkbp9Q2ufWVuEOqAQ==
            -----END AGE ENCRYPTED FILE-----
          recipient: age1num48swewgrlhzvn4mwe0plrd5gv6n9ks6nu2lhkmr5gtplucvhq2lk5xt
    lastmodified: "2026-12-26T07:17:28Z"
    mac: ENC[AES256_GCM,data:7plS7kccWwO6rknOY/MEL8dmGOKdFrBOrItKquVD0YpArhmkk0jR1qNvtNYSHZnFeSL5zw/CfrsgSIukEm51rspBAyFH7YlGNMelUVwUsRjopTCW86NaxD46DpQpMLlCA4nttFTRgIGKVy28hZg94OLHA5MZeq5c0a//slQLqFU=,iv:OXmkgAJOd36I/8T3JJ0iZzYvbCmBqAVQpLXTLr7ZzrM=,tag:IajbHsuZOJ8aDS/RlIKGZg==,type:str]
    unencrypted_suffix: _unencrypted
    version: 3.13.1
