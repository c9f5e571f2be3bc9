import sys,re
def sub(path, *pairs):
    s=open(path).read()
    for a,b in zip(pairs[::2],pairs[1::2]):
        if a not in s: print("MISSING",path,repr(a[:70])); continue
        s=s.replace(a,b)
    open(path,'w').write(s)
def between(path,a,b,new):
    s=open(path).read(); i=s.index(a); j=s.index(b,i) if b else len(s)
    open(path,'w').write(s[:i]+new+s[j:])
