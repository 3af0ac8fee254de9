/* A boot sector: enters 64-bit mode with AVX-512 enabled and runs the program on the first disk. */
        .code16
        .globl _start
_start: cli
        xor %ax, %ax
        mov %ax, %ds
        mov %ax, %es
        mov $2, %al
        out %al, $0x92                  /* open the A20 line */

        mov $0x1000, %di                /* three page tables map the first GiB to itself */
        mov $0x3000, %cx
        xor %al, %al
        rep stosb
        movl $0x2003, 0x1000
        movl $0x3003, 0x2000
        mov $0x3000, %di
        mov $0x83, %eax
1:      mov %eax, (%di)
        add $0x200000, %eax
        add $8, %di
        cmp $0x4000, %di
        jne 1b

        mov $0x1000, %eax
        mov %eax, %cr3
        mov $0x40620, %eax              /* PAE, OSFXSR, OSXMMEXCPT, OSXSAVE */
        mov %eax, %cr4
        mov $0xc0000080, %ecx
        rdmsr
        or $0x100, %eax                 /* long mode */
        wrmsr
        lgdt descriptor
        mov $0x80000003, %eax           /* paging, protection, a real FPU */
        mov %eax, %cr0
        ljmp $8, $long_mode

        .code64
long_mode:
        xor %ecx, %ecx
        xor %edx, %edx
        mov $0xe7, %eax                 /* the state of x87, SSE, AVX and AVX-512 */
        xsetbv

        mov $0x1000000, %edi            /* read the first disk, a sector at a time */
        xor %ebx, %ebx
2:      lea 0xe0000000(%ebx), %esi      /* the sector's number, in LBA mode */
        mov $0x1f2, %dx
        mov $1, %al
3:      out %al, %dx
        mov %esi, %eax
        shr $8, %esi
        inc %dx
        cmp $0x1f7, %dx
        jne 3b
        mov $0x20, %al                  /* READ SECTORS */
        out %al, %dx
4:      in %dx, %al
        test $8, %al
        jz 4b
        mov $0x1f0, %dx
        mov $256, %ecx
        rep insw
        inc %ebx
        cmp $16 * 16 * 63, %ebx
        jne 2b

        mov $0x1000000, %esp
        mov %esp, %eax
        call *%rax

segments:
        .quad 0, 0x00209a0000000000
descriptor:
        .word 15
        .long segments
        .org 510
        .word 0xaa55
