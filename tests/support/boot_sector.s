# Puts a PC into long mode with AVX-512 switched on, reads SECTORS of its disk to 2 MB, and calls that.
    .code16
    cli
    xor %ax, %ax
    mov %ax, %ds
    mov %ax, %es
    mov $2, %al
    out %al, $0x92              # the address line above 1 MB

    mov $0x1000, %di            # three page tables map the first 1 GB to itself
    mov $0x3000 / 4, %cx
    xor %eax, %eax
    rep stosl
    movl $0x2003, 0x1000
    movl $0x3003, 0x2000
    mov $0x3000, %di
    mov $0x83, %eax
page:
    mov %eax, (%di)
    add $0x200000, %eax
    add $8, %di
    cmp $0x4000, %di
    jb page
    mov $0x1000, %eax
    mov %eax, %cr3

    mov $0x40620, %eax          # PAE, OSFXSR, OSXMMEXCPT, OSXSAVE
    mov %eax, %cr4
    mov $0xc0000080, %ecx
    rdmsr
    or $0x100, %eax             # long mode
    wrmsr
    lgdt descriptors
    mov $0x80000033, %eax       # paging, protection, the FPU
    mov %eax, %cr0
    ljmp $8, $long

    .code64
long:
    mov $0x200000, %esp
    xor %ecx, %ecx
    xor %edx, %edx
    mov $0xe7, %eax             # the x87, SSE, AVX and AVX-512 registers
    xsetbv

    mov %esp, %edi
    xor %ebx, %ebx
sector:
    mov $0x1f2, %dx             # ATA's ports: a count, the sector's number by bytes, the drive, the command
    mov %rbx, %rax
    shl $8, %rax
    movabs $0x20e000000001, %rcx
    or %rcx, %rax
port:
    out %al, %dx
    inc %dx
    shr $8, %rax
    jnz port
    dec %dx
wait:
    in %dx, %al
    and $0x88, %al
    cmp $8, %al                 # not busy, and data is ready
    jne wait
    mov $0x1f0, %dx
    mov $256, %ecx
    rep insw
    inc %ebx
    cmp $SECTORS, %ebx
    jb sector
    call *%rsp

    .balign 8
table:
    .quad 0, 0x00209a0000000000
descriptors:
    .word 15
    .long table
    .org 510
    .word 0xaa55
