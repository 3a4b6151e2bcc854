"""With `dra_allocate`, snugfit chooses a pod's DRA devices and writes the allocation itself."""
