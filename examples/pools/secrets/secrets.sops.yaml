proxmox:
    token: ENC[AES256_GCM,data:UKjgXOxbXyuxCCNJYP9WumYNKlMfxliq7GuJ0G8wJZowPLSYsGRWEYUWuMORJolFNnST1eY=,iv:mnuixc7K+uMsLrp+IK6uOO+1IQgo/4RfwyDk9qbmajI=,tag:h+vhE+nF27a5Wvl25iFvHw==,type:str]
sops:
    age:
        - enc: |
            -----BEGIN AGE ENCRYPTED FILE-----
            YWdlLWVuY3J5cHRpb24ub3JnL3YxCi0+IFgyNTUxOSBoc2Y3Vm9yUG0rY3JQc1h3
            UWI3MnFCY3pDajc1MkViYnZUUEUyYno0RlRvCjZFek9HUzlaR2RzL01KQkp4ZUNQ
            bHVZOU4zVlo2ZnlrYVc1ZzhrRFJYNm8KLT4gLm5+UlErNEwtZ3JlYXNlCnNrcEFO
            NmdSVzgyOUVlWEpEcXJ4NDM1MllqRW1halNrbDBEQi83eHdQblBhK2NjL1VHWHRR
            cjZTZm9ML3dMMHIKK21sUlVlODJ2NTh5YjFrYjV4TWVnMmdjUG9ZCi0tLSArTXp6
            Y1BjejRSTDFWU25IaGRZMXdXenc0K3hLc2ExMG1zK3FxS0ZadE53Co3G8IXK7jZF
            3kaRvtmVMVle1lTx4tHk6R+MZpMNWbt5dR5w+AIS+ZRmSTysOhy3lZ/ipNuLV1Vj
            9FxBQfQeoHQ=
            -----END AGE ENCRYPTED FILE-----
          recipient: age1num48swewgrlhzvn4mwe0plrd5gv6n9ks6nu2lhkmr5gtplucvhq2lk5xt
    lastmodified: "2026-12-26T11:20:11Z"
    mac: ENC[AES256_GCM,data:/yRQ6ZotsANXnXknrT2CRhWzttqm65JWnx1K2ZRVOaW5UN8sbbgLy+SjNYNimykKRHbJjDgEAP+DvxDDnxLFZslWpyhYiccdYnECQ9tSXQUBpKj7qV8/5Y7Z+LrKMLJMJ1vd+fahbWkBHvoh5BSTLyLkM9mgvCHP0hvoGAvW8AI=,iv:0+ynKcnWoBd8lFnnJ8XbJL4DLVtTA7mHD8G+uV7zlzs=,tag:sQxQqMDN2ajHXm10or1iQw==,type:str]
    unencrypted_suffix: _unencrypted
    version: 3.13.1
