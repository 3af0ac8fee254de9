SECTIONS {
    . = 0x1000000;
    .all : { *(.entry) *(.text*) *(.rodata*) *(.data*) *(.got*) *(.bss*) }
    /DISCARD/ : { *(.eh_frame*) *(.note*) *(.comment) }
}
